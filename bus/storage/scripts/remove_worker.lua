#!lua flags=allow-oom
-- Unregisters a worker and requeues its episodes, if its lease has expired or it is known to have exited.
local queue, jobs, assignments, leases, _, worker_info = unpack(KEYS)
local worker, has_exited, channel = unpack(ARGV)
local now = redis.call('TIME')
local lease_until = tonumber(redis.call('ZSCORE', leases, worker))
if not lease_until or (has_exited == '0' and lease_until > now[1] * 1000 + math.floor(now[2] / 1000)) then return 0 end
for _, assignment in ipairs(redis.call('ZRANGEBYLEX', assignments, '[' .. worker .. ' ', '(' .. worker .. ' ~')) do
  local episode = assignment:match('%S+$')
  local entry = cjson.decode(redis.call('HGET', jobs, episode) or '{}').entry
  if entry then
    redis.call('ZADD', queue, 0, entry)
    redis.call('HSET', jobs, episode, cjson.encode({entry = entry}))
  end
  redis.call('ZREM', assignments, assignment)
end
redis.call('ZREM', leases, worker)
redis.call('HDEL', worker_info, worker)
redis.pcall('PUBLISH', channel, '')
return 1
