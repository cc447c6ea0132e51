#!lua flags=allow-oom
-- Acquires the lease if it is free, has expired, or belongs to `dead_owner`.
-- Returns the holder, the lease's expiry time and the crash count, or {} if there is nothing to claim.
-- A worker passes `max_crashes`, and claims only an episode that has a job. Any other caller cancels the job.
local head = KEYS[1]
local claimant, lease_ms, dead_owner, max_crashes = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])

local owner, lease_until, length, job, crashes =
  unpack(redis.call('HMGET', head, 'owner', 'lease_until', 'length', 'job', 'strikes'))
if not length or (max_crashes and not job and owner ~= claimant) then return {} end
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
crashes = tonumber(crashes) or 0
if owner == claimant or not owner or owner == dead_owner or (tonumber(lease_until) or 0) <= now_ms then
  if owner and owner ~= claimant then crashes = crashes + 1 end
  if max_crashes and crashes > max_crashes then return {'', 0, crashes} end
  owner, lease_until = claimant, now_ms + lease_ms
  redis.call('HSET', head, 'owner', owner, 'lease_until', lease_until, 'strikes', crashes)
  redis.call('HDEL', head, 'waiting')
  if not max_crashes then redis.call('HDEL', head, 'job', 'order') end
end
return {owner, tonumber(lease_until), crashes}
