"""Finds the ACL rules that Fabula needs and the Redis user lacks."""

import json
from typing import Any

from redis import exceptions

from fabula.bus.storage.commands import ARGUMENT_COUNTS, CHANNEL_COMMANDS
from fabula.bus.storage.connection import get_script_source

_TEST_NAME = "fabula:permission-check"  # used as a key and as a channel
_KEY_RULE, _CHANNEL_RULE = "~fabula:*", "&fabula:*"
_SCRIPT_RULES = ("+evalsha", "+script|load")
RULES_FOR_ANY_READ = frozenset({_KEY_RULE, *_SCRIPT_RULES, "+time"})
_TEST_COMMANDS = {
    _KEY_RULE: ["EVALSHA", "0", "1", _TEST_NAME],  # a script's keys need both read and write access
    **{f"+{name.lower()}": [name, *[_TEST_NAME] * count] for name, count in ARGUMENT_COUNTS.items()},
    "+scan": ["SCAN", "0"],
    "+xread": ["XREAD", "STREAMS", _TEST_NAME, "0"],
}
_CLUSTER_TEST_COMMANDS = {"+cluster|slots": ["CLUSTER", "SLOTS"], "+command": ["COMMAND"], "+asking": ["ASKING"]}


async def find_missing_rules(client: Any, *, is_cluster: bool = False) -> list[str]:
    """Return the missing rules for the one server that `client` is connected to. It writes nothing."""
    commands = _TEST_COMMANDS | (_CLUSTER_TEST_COMMANDS if is_cluster else {})
    try:
        digest = await client.script_load(get_script_source("check_permissions"))
        results = await client.evalsha(digest, 0, *map(json.dumps, commands.values()))
    except exceptions.NoPermissionError:
        return [*_SCRIPT_RULES, *(["+time"] if await _is_time_denied(client) else [])]
    missing = [rule for rule, is_allowed in zip(commands, results, strict=True) if not is_allowed]
    if _KEY_RULE in missing:  # then every command with a key is denied, whatever its own rule
        return [_KEY_RULE]
    if "+publish" in missing and await _is_channel_denied(client):
        channel_rules = {f"+{name.lower()}" for name in CHANNEL_COMMANDS}
        return [_CHANNEL_RULE, *(rule for rule in missing if rule not in channel_rules)]
    return missing


def describe_missing_rules(client: Any, address: str, rules: list[str]) -> str:
    user = client.connection_pool.connection_kwargs.get("username") or "default"
    return (
        f"user {user!r} of Redis at {address} lacks permissions that Fabula needs; "
        f"grant them with `ACL SETUSER {user} {' '.join(rules)}`"
    )


async def _is_channel_denied(client: Any) -> bool:
    """Only the error from a real PUBLISH distinguishes a denied channel from a denied command."""
    try:
        await client.publish(_TEST_NAME, "")
    except exceptions.ResponseError as error:
        return "channel" in str(error)
    return False


async def _is_time_denied(client: Any) -> bool:
    """The script that reads a head calls TIME, which +@read does not grant."""
    try:
        await client.time()
    except exceptions.NoPermissionError:
        return True
    return False
