#!lua flags=allow-oom
-- Extends a worker's lease, unless it has expired: the worker must learn of that from worker_heartbeat.lua.
local leases, worker, lease_ms = KEYS[4], ARGV[1], ARGV[2]
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
if (tonumber(redis.call('ZSCORE', leases, worker)) or 0) <= now_ms then return 0 end
redis.call('ZADD', leases, now_ms + lease_ms, worker)
return 1
