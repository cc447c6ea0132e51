#!lua
-- Logs a `tags_changed` event, or leaves the change for the holder of the lease, to whom append.lua returns it.
-- Unlike a claim, it keeps the episode's fleet job and crash count. Returns 'diverged' if the head is behind the log.
local head, log = unpack(KEYS)
local change, dead_owner, token, before, line, summary, channel, cast = unpack(ARGV)

local owner, lease_until, length = unpack(redis.call('HMGET', head, 'owner', 'lease_until', 'length'))
if not length then return 'retry' end
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
if owner and owner ~= dead_owner and (tonumber(lease_until) or 0) > now_ms then
  redis.call('HSETNX', head, 'tag_change', change)
  return 'retry'
end
if length ~= before then return 'retry' end
local last = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
if not last or last[1] ~= before .. '-0' then return 'diverged' end

redis.call('XADD', log, (before + 1) .. '-0', 'events', line)
redis.call('HSET', head, 'length', before + 1, 'summary', summary, 'touched', now_ms)
redis.call('HDEL', head, 'tag_change')
if owner then redis.call('HSET', head, 'owner', token, 'lease_until', 0) end -- fences a writer that has only stalled
redis.pcall('PUBLISH', channel, before .. ' ' .. cast)
return 'ok'
