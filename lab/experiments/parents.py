"""Loads and checks the recorded episodes whose forks are the samples of an experiment."""

from collections.abc import Sequence

from msgspec.structs import replace

from fabula.agents.measures import Measure
from fabula.agents.tools.policy import ToolInfo
from fabula.bus.concurrency import gather_bounded
from fabula.bus.errors import BadInput, UndeclaredTools
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.fork_checks import check_fork
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.logs import LogSource
from fabula.engine.runtime import Runtime
from fabula.engine.transfer import load_parent

_CHECK_CONCURRENCY = 4


async def load_parents(runtime: Runtime, sources: Sequence[LogSource]) -> list[ExportedLog]:
    """Raise BadInput unless `sources` are distinct episodes of one kind."""
    logs: dict[str, ExportedLog] = {}
    for source in sources:
        log = await load_parent(runtime, source)
        first = next(iter(logs.values()), log)
        if log.episode in logs:
            raise BadInput(f"episode {log.episode} is listed twice; list it once")
        if (cast := log.history.start.cast) != first.history.start.cast:
            raise BadInput(
                f"episode {log.episode} is a {cast} episode, and {first.episode} is a {first.history.start.cast} "
                "episode; give episodes of one kind"
            )
        logs[log.episode] = log
    return list(logs.values())


async def check_parents(runner: BatchRunner, plans: Sequence[ForkPlan], measure: Measure | None) -> None:
    """Raise BadInput, before any call, if a fork in `plans` could be wrong, or `measure` cannot score it."""
    watched_tools: dict[tuple[str, ...], dict[str, ToolInfo]] = {}  # by code, which most episodes have in common

    async def check_plan(plan: ForkPlan) -> None:
        try:
            tools = await check_fork(plan, is_measured=True)
            actors = tuple(spec.actor for start in plan.final_starts for spec in start.roles.values())
            watched_tools.setdefault(actors, {}).update({tool.name: tool for tool in tools if tool.shared_state})
            if measure:
                for start in plan.final_starts:
                    measure.check_cast(start)
                history = plan.parent.history.decode_with(plan.control.build_cast(plan.cut.turn).codec)
                await runner.check_measure(measure, replace(plan.parent, history=history))
        except BadInput as error:
            if len(plans) == 1 or isinstance(error, UndeclaredTools) or plan.parent.episode in str(error):
                raise
            raise BadInput(f"episode {plan.parent.episode}: {error}") from None

    await gather_bounded(map(check_plan, plans), _CHECK_CONCURRENCY)
    runner.watched_tools = [tool for tools in watched_tools.values() for tool in tools.values()]
