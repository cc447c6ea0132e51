#!lua flags=no-writes
-- Returns an episode's head, in the order that head.py parses it. The owner is '' if its lease has expired.
local head = redis.call('HMGET', KEYS[1],
  'summary', 'length', 'owner', 'job', 'ticket', 'order', 'obeyed', 'waiting', 'strikes', 'touched', 'lease_until')
if not head[1] then return {} end
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
if (tonumber(table.remove(head)) or 0) <= now_ms then head[3] = '' end
head[11] = redis.call('EXISTS', KEYS[2])
head[10] = now_ms - (tonumber(head[10]) or 0)
for i = 1, 9 do head[i] = head[i] or '' end
return head
