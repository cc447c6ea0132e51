#!lua flags=no-writes,allow-stale
-- Each argument is a command as a JSON array. Returns 1 for each that the user may run, and otherwise 0.
local results = {}
for index, command in ipairs(ARGV) do
  -- It raises an error for a command that the server has disabled with rename-command.
  local is_known, is_allowed = pcall(redis.acl_check_cmd, unpack(cjson.decode(command)))
  results[index] = is_known and is_allowed and 1 or 0
end
return results
