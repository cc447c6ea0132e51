#!lua
-- Queues an episode and wakes a worker. If it is assigned, wakes its worker, and marks it to be requeued on release.
-- A queue entry is 'PRIORITY PROFILE TIME EPISODE', so each priority and profile is one range, oldest first.
-- With an empty profile, it queues nothing and only sends the wakeup.
local queue, jobs, profiles = KEYS[1], KEYS[2], KEYS[5]
local episode, priority, profile, requirements, channel_prefix, worker_to_wake = unpack(ARGV)
local job = cjson.decode(redis.call('HGET', jobs, episode) or '{}')
if profile ~= '' then
  local now, range = redis.call('TIME'), priority .. ' ' .. profile .. ' '
  redis.call('HSETNX', profiles, profile, requirements)
  if job.worker or not job.entry or job.entry:sub(1, #range) ~= range then
    if job.entry then redis.call('ZREM', queue, job.entry) end
    job.entry = string.format('%s%d.%06d %s', range, now[1], now[2], episode)
  end
  if job.worker then job.again = true else redis.call('ZADD', queue, 0, job.entry) end
  redis.call('HSET', jobs, episode, cjson.encode(job))
end
if job.entry then redis.pcall('PUBLISH', channel_prefix .. (job.worker or worker_to_wake), episode) end
return 'ok'
