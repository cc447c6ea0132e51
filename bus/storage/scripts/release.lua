#!lua flags=allow-oom
-- Releases the lease, if the caller still holds it. Also ends the job, unless it was resubmitted under a newer id.
local head = KEYS[1]
local writer, channel, finished_request_id, awaits_input = unpack(ARGV)
local owner, request_id, job = unpack(redis.call('HMGET', head, 'owner', 'ticket', 'job'))
if owner ~= writer then return 'fenced' end
if request_id == finished_request_id then
  redis.call('HDEL', head, 'job', 'order')
  if job and awaits_input == '1' then redis.call('HSET', head, 'waiting', 1) end
end
redis.call('HDEL', head, 'owner', 'lease_until', 'strikes')
redis.pcall('PUBLISH', channel, '')
return 'ok'
