#!lua flags=no-writes
-- Returns each registered worker's info, and 1 if its lease has not expired.
local leases, worker_info = KEYS[4], KEYS[6]
local now = redis.call('TIME')
local now_ms, result = now[1] * 1000 + math.floor(now[2] / 1000), {}
local workers = redis.call('ZRANGE', leases, 0, -1, 'WITHSCORES')
for i = 1, #workers, 2 do
  table.insert(result, {redis.call('HGET', worker_info, workers[i]), tonumber(workers[i + 1]) > now_ms and 1 or 0})
end
return result
