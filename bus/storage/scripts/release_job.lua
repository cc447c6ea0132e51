#!lua flags=allow-oom
-- Ends an episode's assignment to a worker. Requeues it if it is unfinished, or was enqueued again meanwhile.
local queue, jobs, assignments = unpack(KEYS)
local worker, claim_id, episode, is_unfinished = unpack(ARGV)
local assignment = worker .. ' ' .. claim_id .. ' ' .. episode
if not redis.call('ZSCORE', assignments, assignment) then return 0 end
local job = cjson.decode(redis.call('HGET', jobs, episode) or '{}')
local is_requeued = job.entry and (is_unfinished ~= '0' or job.again)
if is_requeued then
  redis.call('ZADD', queue, 0, job.entry)
  redis.call('HSET', jobs, episode, cjson.encode({entry = job.entry}))
else
  redis.call('HDEL', jobs, episode)
end
redis.call('ZREM', assignments, assignment) -- last, so that a retry after a failure still finds the episode
return is_requeued and 1 or 0
