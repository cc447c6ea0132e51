#!lua
-- Creates a key, unless it exists. Returns 1 if it did. Only the first write can fail, since all are one command.
-- ARGV: the command, then the arguments of each call as a word count and that many words.
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
local index = 2
while index <= #ARGV do
  redis.call(ARGV[1], KEYS[1], unpack(ARGV, index + 1, index + ARGV[index]))
  index = index + ARGV[index] + 1
end
return 1
