#!lua flags=allow-oom
-- Adds a call's usage to a counter. A retry may count it twice, which can only reduce spending.
-- ARGV: the counter's expiry in seconds, then calls, tokens and cost.
redis.call('HINCRBY', KEYS[1], 'calls', ARGV[2])
redis.call('HINCRBY', KEYS[1], 'tokens', ARGV[3])
-- Redis persists every write, even one that changes nothing.
if tonumber(ARGV[4]) ~= 0 then redis.call('HINCRBYFLOAT', KEYS[1], 'cost_usd', ARGV[4]) end
if redis.call('PTTL', KEYS[1]) < 0 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
return 'ok'
