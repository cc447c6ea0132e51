"""The Redis commands that Fabula sends, directly or from its scripts."""

import re

# The values are valid argument counts, because redis.acl_check_cmd takes a complete command.
READ_COMMANDS = {
    "EXISTS": 1,
    "GET": 1,
    "HEXISTS": 2,
    "HGET": 2,
    "HGETALL": 1,
    "HKEYS": 1,
    "HLEN": 1,
    "HMGET": 2,
    "LLEN": 1,
    "LRANGE": 3,
    "PTTL": 1,
    "SMEMBERS": 1,
    "TIME": 0,
    "TYPE": 1,
    "XRANGE": 3,
    "XREVRANGE": 3,
    "ZCARD": 1,
    "ZLEXCOUNT": 3,
    "ZMSCORE": 2,
    "ZRANGE": 3,
    "ZRANGEBYLEX": 3,
    "ZREVRANGE": 3,
    "ZSCORE": 2,
}
WRITE_COMMANDS = {
    "DEL": 1,
    "EXPIRE": 2,
    "GETEX": 1,
    "HDEL": 2,
    "HINCRBY": 3,
    "HINCRBYFLOAT": 3,
    "HSET": 3,
    "HSETNX": 3,
    "LREM": 3,
    "PEXPIRE": 2,
    "RPUSH": 2,
    "SADD": 2,
    "SET": 2,
    "SREM": 2,
    "XADD": 4,
    "XTRIM": 3,
    "ZADD": 3,
    "ZREM": 2,
    "ZREMRANGEBYSCORE": 3,
}
CHANNEL_COMMANDS = {"PUBLISH": 2, "SUBSCRIBE": 1, "UNSUBSCRIBE": 1}
ARGUMENT_COUNTS = READ_COMMANDS | WRITE_COMMANDS | CHANNEL_COMMANDS


def is_read_only_script(source: str) -> bool:
    return "no-writes" in source.partition("\n")[0]


def add_permission_guard(source: str) -> str:
    """Return the script `source`, changed to fail before its first write if the ACL denies any of its commands.

    Redis does not roll a script back. It checks access to KEYS beforehand, but each command only when it is called.
    A command in `redis.pcall` is optional, and is not checked.
    """
    if is_read_only_script(source):
        return source
    shebang, _, body = source.partition("\n")
    guards = [
        f"if not redis.acl_check_cmd('{name}'{', KEYS[1]' * ARGUMENT_COUNTS[name]}) then "
        f"return redis.error_reply('NOPERM the user lacks the ACL rule +{name.lower()}') end "
        for name in sorted(ARGUMENT_COUNTS.keys() & re.findall(r"redis\.call\('(\w+)'", body))
    ]
    return f"{shebang}\n{''.join(guards)}{body}"  # no line is added, so line numbers in errors match the file
