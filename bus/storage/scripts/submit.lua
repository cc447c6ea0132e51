#!lua
-- Submits an episode to the fleet, optionally with a person's input. An empty `job` cancels the request.
local head = KEYS[1]
local request_id, job, input, channel = unpack(ARGV)
local length, last_id, had_job, pending_input = unpack(redis.call('HMGET', head, 'length', 'ticket', 'job', 'order'))
if not length then return 'missing' end
if last_id == request_id then return 'ok' end -- a retry
if job == '' then
  redis.call('HDEL', head, 'job', 'order', 'waiting')
elseif pending_input then
  return 'busy'
else
  redis.call('HSET', head, 'job', job)
  if input ~= '' then redis.call('HSET', head, 'order', input) end
end
redis.call('HSET', head, 'ticket', request_id)
redis.pcall('PUBLISH', channel, '')
return (had_job or job ~= '') and 'ok' or 'idle'
