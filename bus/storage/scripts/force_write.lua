#!lua flags=allow-oom
-- Runs one small write even at maxmemory, for the commands that free memory. ARGV: the command, then its arguments.
return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))
