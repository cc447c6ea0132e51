"""Records any agent program."""

from collections.abc import Callable, Sequence
from typing import Any

from fabula.agents.command import Command
from fabula.agents.tools.policy import ToolKinds
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.launcher import OnEvent, open_new_episode, run_until_idle
from fabula.engine.program_start import build_program_start
from fabula.engine.results import Result
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.tags import TagValues


async def record(
    program: Callable[..., Any] | Command | Sequence[str],
    task: Any = None,
    *,
    tags: TagValues | None = None,
    tools: ToolKinds | None = None,
    timeout_s: float | None = None,
    seed: int = 0,
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
) -> Result:
    """Run `program`, recording its model and tool calls, and return the result.

    `program` is a sync or async function, which is given `task` unless that is None, or a command as a list of
    arguments or a `Command`. `task` is a string or JSON values. `tags` label the episode. `timeout_s` limits each call,
    and the time between calls. The other parameters are those of `run`.

    If the program raises or exits with a nonzero code, the status is "failed", and `resume` continues it. Raise
    BadInput if an argument is invalid, or the provider rejects the key or model name.
    """
    resolver = RoleResolver(load_config(config))
    start, inputs = build_program_start(resolver, program, task, seed, tags, tools, timeout_s)
    return await run_until_idle(open_new_episode(start, inputs, resolver.user_code, resolver.config, on_event))
