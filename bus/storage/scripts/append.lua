#!lua
-- Adds one commit to a log and renews the lease. An empty commit only renews.
-- The first line makes a full server refuse the script before it writes anything.
-- The fixed arguments are followed by operations, as triples, which commit with the events:
--   'member', episode, parent: the first operation of a new log;   'text', digest, paragraph;
--   'call', key, its new index entry;   'obeyed', request id, '';   'progress', '', '': reset the crash count;
--   'repair', '', '': update a head that is behind its log, even though the commit has no events.
-- XADD is the commit point. The writes before it are harmless without it, and those after it go to keys that have
-- already been read, so they cannot fail with WRONGTYPE.
local head, log, interventions, texts, calls, members = unpack(KEYS)
local writer, lease_ms, before, after, lines, summary, channel, cast = unpack(ARGV, 1, 8)

local owner, length, tag_change = unpack(redis.call('HMGET', head, 'owner', 'length', 'tag_change'))
if not length and ARGV[9] == 'member' then
  if redis.call('HEXISTS', members, ARGV[11]) == 0 and ARGV[11] ~= '' then return 'orphan' end
  -- A single entry without a head is a first commit that version 0.1.0 tore, and never acknowledged.
  if #redis.call('XREVRANGE', log, '+', '-', 'COUNT', 2) == 1 then redis.call('DEL', log) end
  owner, length = writer, '0'
end
if owner ~= writer then return 'fenced' end
if length ~= before then
  -- The length is already `after` if this is a retry of a commit whose reply was lost.
  if length == after then return 'ok' end
  -- Version 0.1.0 could fail between XADD and HSET. The stream is authoritative, and the writer has read all of it.
  local last = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  if tonumber(length) > tonumber(before) or not last or last[1] ~= before .. '-0' then return 'diverged' end
end

for i = 9, #ARGV, 3 do
  local kind, name, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if kind == 'text' then
    redis.call('HSETNX', texts, name, value)
  elseif kind == 'call' then
    local entry = redis.call('HGET', calls, name)
    if value == '' then -- the call ended without a result, so release its reservation
      if entry and entry:sub(-#writer) == writer then redis.call('HDEL', calls, name) end
    elseif not entry or entry:sub(1, 6) == 'making' then
      redis.call('HSET', calls, name, value .. ' ' .. after)
    end
  end
end

local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
if after == before then
  redis.call('HSET', head, 'lease_until', now_ms + lease_ms)
else
  redis.call('XADD', log, after .. '-0', 'events', lines)
  redis.call('HSET', head, 'length', after, 'summary', summary, 'touched', now_ms, 'lease_until', now_ms + lease_ms)
  redis.pcall('PUBLISH', channel, before .. ' ' .. cast)
end

for i = 9, #ARGV, 3 do
  local kind, name, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if kind == 'member' then
    redis.call('HSET', members, name, value)
    redis.call('HSET', head, 'owner', writer)
  elseif kind == 'obeyed' then
    redis.call('HSET', head, 'obeyed', name)
    if redis.call('HGET', head, 'ticket') == name then redis.call('HDEL', head, 'order') end
  elseif kind == 'progress' then
    redis.call('HDEL', head, 'strikes')
  elseif kind == 'repair' and length ~= before then
    redis.call('HSET', head, 'length', after, 'summary', summary)
  end
end
local reply = redis.call('EXISTS', interventions) == 1 and 'mail' or 'ok'
if not tag_change then return reply end
redis.call('HDEL', head, 'tag_change') -- see tag.lua
return {reply, tag_change}
