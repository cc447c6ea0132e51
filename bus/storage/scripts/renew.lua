#!lua flags=allow-oom
-- Extends the lease on an episode, if the caller still holds it.
local head, writer, lease_ms = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HGET', head, 'owner') ~= writer then return 0 end
local now = redis.call('TIME')
redis.call('HSET', head, 'lease_until', now[1] * 1000 + math.floor(now[2] / 1000) + lease_ms)
return 1
