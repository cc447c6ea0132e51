#!lua flags=no-writes
-- Returns 1 if the episode is in Redis, and the catalog of its tree.
local catalog, members, head = unpack(KEYS)
local is_in_redis = redis.call('HEXISTS', members, ARGV[1]) * redis.call('HEXISTS', head, 'length')
return {is_in_redis, redis.call('GET', catalog) or ''}
