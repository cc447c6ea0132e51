"""A task with the cast that runs it, and its runs as the samples of an experiment."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from fabula.agents.command import TASK_PLACEHOLDER, Command
from fabula.agents.kind import STORY, EpisodeKind, StartRequest
from fabula.agents.measures import Measure
from fabula.agents.registry import get_codec
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Intervened, Message, Start, ToolPolicy, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.log.requests import compute_key
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.config import Config
from fabula.engine.content_ids import list_endpoint_ids
from fabula.engine.forecast import Forecast, forecast_from_usage, forecast_measure, forecast_stories, sum_forecasts
from fabula.engine.fork_plan import ForkPlan, ForkRequest, plan_fork
from fabula.engine.member_changes import change_member
from fabula.engine.role_resolver import RoleResolver
from fabula.lab.experiments.tasks import Task
from fabula.replay.interventions import Intervention

_MAX_RUNS_FOR_FORECAST = 20


class Scenario(NamedTuple):
    """The `start` and `inputs` of a new episode for `task`."""

    task: Task
    start: Start
    inputs: Sequence[Message]

    def with_policy(self, policy: ToolPolicy) -> Scenario:
        return self._replace(start=replace(self.start, tools=policy))

    def plan_changes(self, resolver: RoleResolver, interventions: Sequence[Intervention]) -> ForkPlan:
        """Return the plan of a fork at turn 0, without a run to fork. Raise BadInput for an invalid intervention."""
        return plan_fork(self.build_log(), ForkRequest(interventions, 0), resolver.config, resolver.user_code)

    def build_log(self) -> ExportedLog:
        factory = EventFactory()
        return ExportedLog("", History([factory.create_event(body, BUS, 0) for body in (self.start, *self.inputs)]), {})

    async def run_sample(self, runner: BatchRunner, repeat: int, declared: ToolsDeclared, arm: str) -> EpisodeRun:
        """Run the scenario with the current code, in the same tree of forks as its earlier runs, to reuse their calls.

        A stored run is never reused whole, because user code can depend on more than its fingerprint covers.
        """
        start = replace(self.start, seed=self.start.seed + repeat)
        root = self.compute_root_id(runner.config, repeat)
        if run := await runner.run_if_absent(start, self.inputs, root, arm):
            return run
        log = await ExportedLog.load(runner.store, root, get_codec(start.cast))
        plan = plan_recast(runner, log, start, declared)
        cut = replace(plan.cut, dropped=(*plan.cut.dropped, *_list_failed_calls(log.history)))
        return await runner.run_fork(plan._replace(cut=cut), arm=arm)

    def compute_root_id(self, config: Config, repeat: int) -> str:
        """Forks inherit the seed, the inputs and the kinds of tools, so the id depends on those."""
        start = self.start
        actors = sorted((role, spec.actor) for role, spec in start.roles.items())
        kinds = sorted(start.tools.kinds.items()) if start.tools else []
        identity = (start.cast, start.seed + repeat, actors, self.inputs, kinds, list_endpoint_ids(start, config))
        return compute_key("sample", identity)[:12]


def _list_failed_calls(history: History) -> list[str]:
    """Return the ids of the attempts of each call that the provider never answered, for a later run to send again.

    The other arm of a pair must share such a failure instead, or only it would get a second chance.
    """
    attempts = defaultdict(list)
    for event in history.calls.values():
        attempts[event.role, event.turn, event.body.purpose, event.body.occurrence].append(event)
    return [event.id for events in attempts.values() if not events[-1].body.outcome.is_shareable for event in events]


def plan_recast(runner: BatchRunner, log: ExportedLog, start: Start, declared: ToolsDeclared) -> ForkPlan:
    """Return the plan of a fork of `log` at turn 0 that has the roles, settings and metadata of `start`."""
    plan = plan_fork(log, ForkRequest((), 0, declared=declared), runner.config, runner.user_code)
    old, new = (
        msgspec.json.decode(
            msgspec.json.encode({"roles": item.roles, "settings": item.settings, "metadata": item.metadata or {}})
        )
        for item in (log.history.get_start(0), start)
    )
    if old == new:
        return plan
    change = Reconfigure({name: value for name, value in new.items() if value != old[name]})
    records = (*plan.treatment.records, Intervened(0, "another version of the cast", change))
    return plan._replace(treatment=plan.treatment._replace(records=records))


def build_scenarios(
    kind: EpisodeKind, resolver: RoleResolver, request: StartRequest, tasks: Mapping[str, Task]
) -> list[Scenario]:
    """Return `request` applied to each of `tasks`, by location. Raise BadInput if one is invalid or repeated."""
    program: Any = request.use.get(kind.member_owner or "")
    if isinstance(program, Command) and not program.takes_task:
        raise BadInput(f"no argument of `{program.describe()}` contains {TASK_PLACEHOLDER}, which each task replaces")
    scenarios, locations = [], dict[str, str]()
    for location, task in tasks.items():
        options = {**task.options, **request.options}
        start, inputs = kind.build_start(resolver, request._replace(scenario=task.value, options=options))
        inputs = list(task.inputs or inputs)
        if (first := locations.setdefault(compute_key(start.settings, inputs), location)) != location:
            raise BadInput(f"{location} is listed twice, also as {first}; list it once, and give `repeats=`")
        for name, choice in request.use.items() if kind.member_owner else ():
            start = start if name == kind.member_owner else change_member(start, name, choice, resolver)
        scenarios.append(Scenario(task, replace(start, metadata=dict(task.metadata) or UNSET), inputs))
    return scenarios


async def forecast_scenarios(
    runner: BatchRunner, scenarios: Sequence[Scenario], starts: Sequence[Start], repeats: int, measure: Measure
) -> Forecast:
    """Return the forecast of each of `scenarios` with each cast in `starts`. For user code, it needs earlier runs."""
    runs = repeats * len(scenarios) * len(starts)
    if starts[0].cast == STORY:
        first_settings = scenarios[0].start.settings
        stories = [
            replace(start, settings=scenario.start.settings)
            if start.settings["turns"] == first_settings["turns"]
            else start
            for scenario in scenarios
            for start in starts
        ]
        forecast = forecast_stories(stories, repeats, runner.config)
    else:
        roots = [scenario.compute_root_id(runner.config, 0) for scenario in scenarios[:_MAX_RUNS_FOR_FORECAST]]
        usages = [item.usage for item in (await runner.store.read_summaries(roots)).values() if item.has_outcome]
        forecast = forecast_from_usage(runs, usages, runs / len(usages)) if usages else Forecast(runs)
    return sum_forecasts([forecast, forecast_measure(measure, runs, runner.config)], None)
