#!lua flags=allow-oom
-- Assigns queued episodes to a worker, live ones first. Returns the time, all profiles if their number differs from
-- `profile_count`, and the queue entries. A retry has the same `claim_id`, and gets the first attempt's entries.
local queue, jobs, assignments, leases, profiles = unpack(KEYS)
local worker, claim_id, profile_count = ARGV[1], ARGV[2], ARGV[5]
local limit, batch_limit = tonumber(ARGV[3]), tonumber(ARGV[4])
local prefix, entries = worker .. ' ' .. claim_id .. ' ', {}
for _, assignment in ipairs(redis.call('ZRANGEBYLEX', assignments, '[' .. prefix, '(' .. prefix .. '~')) do
  entries[#entries + 1] = cjson.decode(redis.call('HGET', jobs, assignment:sub(#prefix + 1)) or '{}').entry
end
if #entries == 0 and redis.call('ZSCORE', leases, worker) then
  for priority = 0, 1 do
    if priority == 1 then limit = math.min(limit, batch_limit) end
    for i = 6, #ARGV do
      local range = priority .. ' ' .. ARGV[i] .. ' '
      for _, entry in ipairs(redis.call('ZRANGEBYLEX', queue, '[' .. range, '(' .. range .. '~', 'LIMIT', 0, limit)) do
        local episode = entry:match('%S+$')
        redis.call('HSET', jobs, episode, cjson.encode({entry = entry, worker = worker, load = claim_id}))
        redis.call('ZADD', assignments, 0, prefix .. episode)
        redis.call('ZREM', queue, entry) -- last, so that a failure cannot drop the episode
        table.insert(entries, entry)
        limit = limit - 1
      end
    end
  end
end
local all_profiles = redis.call('HLEN', profiles) ~= tonumber(profile_count) and redis.call('HGETALL', profiles) or {}
return {redis.call('TIME'), all_profiles, entries}
