#!lua flags=allow-oom
-- Adjusts a model's rate limit. `target` is 'tokens' for usage that differs from the estimate, 'rest' for a delay that
-- the provider requested, or the slot of an in-flight request, whose lease is then renewed.
local limiter, in_flight = unpack(KEYS)
local target, delta_ms = ARGV[1], tonumber(ARGV[2])
local now = redis.call('TIME')
local now_ms = now[1] * 1000 + now[2] / 1000
if target == 'tokens' or target == 'rest' then
  local base_ms = math.max(tonumber(redis.call('HGET', limiter, target)) or 0, now_ms)
  redis.call('HSET', limiter, target, target == 'tokens' and base_ms + delta_ms or math.max(base_ms, now_ms + delta_ms))
  redis.call('PEXPIRE', limiter, 86400000)
else
  redis.call('ZADD', in_flight, 'XX', now_ms + delta_ms, target)
end
return 'ok'
