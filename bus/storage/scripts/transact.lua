#!lua flags=allow-oom
-- Replaces a tree's catalog and runs a list of writes, unless the tree has changed since the caller read it.
-- KEYS: the catalog, the members, the head of each guarded episode, then every other key that the writes name.
-- ARGV: the expected and the new catalog; the expected member count, or ''; '1' if no guarded episode may have a
-- lease or a job; the number of guarded episodes and the expected length of each; then each write as a word count
-- and that many words.
-- Redis has no rollback, so everything that could make a write fail is tested before the first one.
local expected, new, member_count, must_be_idle, guard_count = unpack(ARGV, 1, 5)
local catalog = redis.call('GET', KEYS[1]) or ''
if catalog == new then return 1 end -- a retry: each new catalog has a random revision
if catalog ~= expected then return 0 end
if member_count ~= '' and redis.call('HLEN', KEYS[2]) ~= tonumber(member_count) then return 0 end
local now_ms = redis.call('TIME')[1] * 1000
for i = 1, tonumber(guard_count) do
  local length, job, lease_until = unpack(redis.call('HMGET', KEYS[2 + i], 'length', 'job', 'lease_until'))
  if (length or '') ~= ARGV[5 + i] then return 0 end
  if must_be_idle == '1' and (job or (tonumber(lease_until) or 0) > now_ms) then return 0 end
end

local writes, index = {{'SET', KEYS[1], new}}, 6 + guard_count
while index <= #ARGV do
  table.insert(writes, {unpack(ARGV, index + 1, index + ARGV[index])})
  index = index + ARGV[index] + 1
end
local permitted = {}
for _, write in ipairs(writes) do
  if not permitted[write[1]] and not redis.acl_check_cmd(unpack(write)) then
    return redis.error_reply('NOPERM the user lacks the ACL rule +' .. write[1]:lower())
  end
  permitted[write[1]] = true
end
for _, write in ipairs(writes) do redis.call(unpack(write)) end
return 1
