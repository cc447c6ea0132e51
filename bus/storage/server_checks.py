"""Checks that a Redis server's version, durability settings and permissions are suitable for storing logs."""

import asyncio
import time
from contextlib import aclosing
from typing import Any, NamedTuple

from redis import exceptions

from fabula.bus.errors import BadInput
from fabula.bus.storage.connection import URL_HINT, Connection
from fabula.bus.storage.permissions import RULES_FOR_ANY_READ, describe_missing_rules, find_missing_rules

MIN_REDIS_VERSION = (7, 0)
ACCEPT_LOSS_VARIABLE = "FABULA_REDIS_ACCEPT_LOSS"
_LOADING_TIMEOUT_S = 60


class ServerProblems(NamedTuple):
    """Reasons to allow only reads on a server. Each is a message for the user, or an empty string."""

    permission_error: str
    durability_risk: str


async def check_servers(connection: Connection) -> ServerProblems:
    """Check the server. If it is a cluster node, join the cluster and check every primary.

    Raise BadInput if a server is unreachable, is too old, is a Sentinel, or may evict keys.
    """
    address = connection.address
    try:
        problems, is_cluster = await _check_server(connection.client, address)
        results = [problems]
        if is_cluster:
            try:
                await connection.join_cluster()
            except exceptions.RedisClusterException, exceptions.ResponseError:
                if problems.permission_error:
                    raise BadInput(problems.permission_error) from None
                raise
            results = []
            for node in connection.cluster.get_primaries():
                async with aclosing(connection.create_client(host=node.host, port=node.port)) as server:
                    results.append((await _check_server(server, f"{node.host}:{node.port}"))[0])
    except exceptions.AuthenticationError:
        raise BadInput(f"Redis at {address} refused the user or password; correct them in FABULA_REDIS_URL") from None
    except exceptions.NoPermissionError as error:
        raise BadInput(f"Redis at {address} denied a command ({error}); grant it with ACL SETUSER") from None
    except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
        raise BadInput(f"cannot reach Redis at {address} ({error}); start it, or {URL_HINT}") from None
    return ServerProblems(*(next(filter(None, messages), "") for messages in zip(*results, strict=True)))


async def _check_server(server: Any, address: str) -> tuple[ServerProblems, bool]:
    """Return the problems of one server, and whether it is a cluster node."""
    try:
        info = await _wait_for_info(server)
    except exceptions.NoPermissionError as error:
        if "'info'" not in str(error):
            raise
        rules = [*await find_missing_rules(server), "+info", "+config|get"]  # -@dangerous removes both
        raise BadInput(describe_missing_rules(server, address, rules)) from None
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise BadInput(
            f"Redis at {address} is a Sentinel, which stores no data; set FABULA_REDIS_URL to the address of the "
            "primary, which `SENTINEL MASTERS` shows"
        )
    risk, is_cluster = await _describe_durability_risk(server, info, address), bool(info.get("cluster_enabled"))
    rules = await find_missing_rules(server, is_cluster=is_cluster)
    permission_error = describe_missing_rules(server, address, rules) if rules else ""
    if read_rules := [rule for rule in rules if rule in RULES_FOR_ANY_READ]:
        raise BadInput(describe_missing_rules(server, address, read_rules))
    risk = risk and f"Redis at {address} {risk}, or set {ACCEPT_LOSS_VARIABLE}=1 to accept that"
    return ServerProblems(permission_error, risk), is_cluster


async def _wait_for_info(server: Any) -> dict[str, Any]:
    """Return INFO once loading has finished. Until then, the server reports its append-only file as disabled."""
    deadline = time.monotonic() + _LOADING_TIMEOUT_S
    while (info := await server.info()).get("loading"):
        if time.monotonic() > deadline:
            raise exceptions.BusyLoadingError("it is still loading its data")
        await asyncio.sleep(0.05)
    return dict(info)


async def _describe_durability_risk(server: Any, info: dict[str, Any], address: str) -> str:
    """Describe how the server can lose acknowledged writes, or return an empty string."""
    version = str(info.get("redis_version", "0"))
    if tuple(int(part) for part in version.split(".")[:2]) < MIN_REDIS_VERSION:
        raise BadInput(f"Redis at {address} is version {version}; use 7.0 or newer")
    if info.get("maxmemory") and (policy := str(info.get("maxmemory_policy"))) != "noeviction":
        # The volatile policies never evict logs, but do evict budget counters and messages between workers.
        raise BadInput(f"Redis at {address} has maxmemory-policy {policy}, which deletes data; set it to noeviction")
    consequence = "can lose acknowledged events in a crash; set appendonly yes and appendfsync always"
    if not info.get("aof_enabled"):
        return f"has no append-only file, so it {consequence}"
    try:
        settings = await server.config_get("*appendfsync*")
    except exceptions.ResponseError:
        return "hides its appendfsync setting, so it may lose acknowledged events in a crash; allow CONFIG GET"
    if settings.get("appendfsync") != "always":
        return f"has appendfsync {settings.get('appendfsync')}, so it {consequence}"
    if settings.get("no-appendfsync-on-rewrite") == "yes":
        return "can lose acknowledged events in a crash during a rewrite; set no-appendfsync-on-rewrite no"
    if info.get("connected_slaves"):
        return "has replicas, and a failover to one can lose acknowledged events; run it with none"
    return ""
