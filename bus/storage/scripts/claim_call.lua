#!lua
-- Compare-and-set on one entry of the call index. Returns the resulting entry. '' means no entry.
local key, entry, expected = ARGV[1], ARGV[2], ARGV[3]
local current = redis.call('HGET', KEYS[1], key) or ''
if current ~= expected then return current end
redis.call('HSET', KEYS[1], key, entry)
return entry
