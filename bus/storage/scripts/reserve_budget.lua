#!lua
-- Counts one call. If a budget is exhausted, returns that budget's index and the name of its limit instead.
-- ARGV: the counter's expiry in seconds, then the limits on calls, tokens and cost of each budget.
local names = {'calls', 'tokens', 'cost_usd'}
local used = redis.call('HMGET', KEYS[1], unpack(names))
for i = 2, #ARGV do
  local limit, name_index = tonumber(ARGV[i]), (i - 2) % 3 + 1
  if limit and (tonumber(used[name_index]) or 0) >= limit then return {math.floor((i - 2) / 3), names[name_index]} end
end
redis.call('HINCRBY', KEYS[1], 'calls', 1)
redis.call('EXPIRE', KEYS[1], ARGV[1])
return {}
