#!lua flags=allow-oom
-- Registers a worker or renews its lease. Returns 1 if the lease had expired or did not exist.
local leases, worker_info = KEYS[4], KEYS[6]
local worker, lease_ms, info = unpack(ARGV)
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + math.floor(now[2] / 1000)
local had_expired = (tonumber(redis.call('ZSCORE', leases, worker)) or 0) <= now_ms
redis.call('HSET', worker_info, worker, info) -- first, because list_workers.lua expects it for every lease
redis.call('ZADD', leases, now_ms + lease_ms, worker)
return had_expired and 1 or 0
