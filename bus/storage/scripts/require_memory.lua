#!lua
-- Fails if the server that has KEYS[1] is at maxmemory, because the first line does not have allow-oom.
-- Returns the server's time in milliseconds.
return redis.call('TIME')[1] * 1000
