#!lua
-- The rate limit of one model, shared by all clients. Returns 0 to admit a request, or else milliseconds to wait.
-- Requests and tokens each advance a timestamp. A request is admitted while both are under a second in the future.
local limiter, in_flight = unpack(KEYS)
local slot, is_live = ARGV[1], ARGV[2] == '1'
local request_ms, token_ms = tonumber(ARGV[3]), tonumber(ARGV[4])
local max_in_flight, lease_ms = tonumber(ARGV[5]), tonumber(ARGV[6])
local now = redis.call('TIME')
local now_ms, times = now[1] * 1000 + now[2] / 1000, redis.call('HMGET', limiter, 'requests', 'tokens', 'rest', 'live')
for i = 1, 4 do times[i] = math.max(tonumber(times[i]) or 0, now_ms) end
local requests_at, tokens_at, resume_at, live_until = unpack(times)

local wait_ms = math.max(requests_at - 1000, tokens_at - 1000, resume_at, is_live and 0 or live_until) - now_ms
if max_in_flight > 0 and not redis.call('ZSCORE', in_flight, slot) then
  redis.call('ZREMRANGEBYSCORE', in_flight, 0, now_ms)
  if redis.call('ZCARD', in_flight) >= max_in_flight then wait_ms = math.max(wait_ms, 20) end
end
if wait_ms > 0 then
  if is_live then -- delay batch requests until this live request is admitted
    redis.call('HSET', limiter, 'live', math.max(live_until, now_ms + math.min(wait_ms, 1000) + 50))
    redis.call('PEXPIRE', limiter, 86400000)
  end
  return math.min(math.ceil(wait_ms), 1000) -- an adjustment may shorten a long wait
end
if request_ms + token_ms > 0 then
  redis.call('HSET', limiter, 'requests', requests_at + request_ms, 'tokens', tokens_at + token_ms)
  redis.call('PEXPIRE', limiter, 86400000)
end
if max_in_flight > 0 then redis.call('ZADD', in_flight, now_ms + lease_ms, slot) end
return 0
