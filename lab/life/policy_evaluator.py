"""Evaluates a policy that must run as an actor: one episode per issue, and one fork per counterfactual."""

import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fabula.agents.kind import LIFE
from fabula.agents.life.messages import ActionDecided, EpisodeClosed, IssueGiven, PlanRated, ViewAssigned
from fabula.agents.life.state import LifeState
from fabula.agents.registry import get_codec
from fabula.agents.user_code import UserCode
from fabula.bus.concurrency import gather_or_cancel
from fabula.bus.errors import FabulaError
from fabula.bus.log.events import Call, Failure, Message, RoleSpec, Start, ToolPolicy, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.config import Config
from fabula.engine.content_ids import compute_episode_id, compute_fork_id
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.runtime import Runtime
from fabula.policies.life.view import Action, View
from fabula.replay.interventions import World
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.issue import Counterfactual, Issue

_PROVIDER_FAILURES = ("timeout", "error", "rejected", "truncated", "filtered", "empty")


class PolicyEvaluator:
    """Its episodes have content ids, so a second run makes only the calls that the first did not."""

    def __init__(
        self, runtime: Runtime, config: Config, user_code: Mapping[str, UserCode], max_calls: int | None
    ) -> None:
        self.runner = BatchRunner(runtime, config, user_code, max_calls, is_final=_is_final)
        self._has_reported_refusal = False

    async def run_issue(self, start: Start, issue: Issue) -> list[View]:
        """Return the policy's final view in each world of `issue`. A view has no plan if the policy failed."""
        run = await self.run_episode(start, [IssueGiven(issue)])
        if run.result.status != "completed":
            return [_get_final_view(run)] * (1 + len(issue.counterfactual_bundle))
        parent = await ExportedLog.load(self.runner.store, run.result.episode, get_codec(LIFE))
        forks = (self._run_counterfactual(parent, change) for change in issue.counterfactual_bundle)
        return [_get_final_view(run), *await gather_or_cancel(*forks)]

    async def rate_plan(self, judge: RoleSpec, view: View, plan: Plan) -> int | None:
        inputs = [ViewAssigned("", view), ActionDecided(Action("commit", plan=plan)), EpisodeClosed()]
        run = await self.run_episode(Start(cast=LIFE, roles={"judge": judge}), inputs)
        return next((event.body.rating for event in run.events if isinstance(event.body, PlanRated)), None)

    async def run_episode(self, start: Start, inputs: Sequence[Message]) -> EpisodeRun:
        """Raise FabulaError if the provider, and not the policy, stops the episode."""
        episode_id = compute_episode_id(start, inputs, self.runner.config)
        return self._check_run(await self.runner.run_episode(start, inputs, episode_id))

    async def _run_counterfactual(self, parent: ExportedLog, change: Counterfactual) -> View:
        runner, episode_id = self.runner, compute_fork_id(parent.episode, change.changed_variables)
        if not (run := await runner.reuse_episode(episode_id)):
            declared = ToolsDeclared(allowed=(parent.history.tool_policy or ToolPolicy()).allowed)  # never inherited
            request = ForkRequest([World(change.changed_variables)], parent.history.last_turn, declared=declared)
            plan = plan_fork(parent, request, runner.config, runner.user_code)
            run = await runner.run_fork(plan, episode_id=episode_id)
        return _get_final_view(self._check_run(run))

    def _check_run(self, run: EpisodeRun) -> EpisodeRun:
        episode = run.result.episode
        if not _is_final(run):
            raise FabulaError(f"episode {episode} stopped: {run.result.reason}; run this again to go on from there")
        if _get_failed_call_status(run) == "refused" and not self._has_reported_refusal:
            self._has_reported_refusal = True
            logging.getLogger("fabula").warning(
                "The model refused in episode %s. Each refusal counts as a failure.", episode
            )
        return run


def _is_final(run: EpisodeRun) -> bool:
    """Return True if `run` completed, or failed through the policy's own fault."""
    status = run.result.status
    return status == "completed" or (status == "failed" and _get_failed_call_status(run) not in _PROVIDER_FAILURES)


def _get_failed_call_status(run: EpisodeRun) -> str | None:
    """Return the outcome status of the last call of the act that stopped a failed episode."""
    stops = [event for event in run.events if isinstance(event.body, Failure) and event.body.then == "stop"]
    if run.result.status != "failed" or not stops:
        return None
    act = (stops[-1].role, stops[-1].cause)
    calls = [event.body for event in run.events if isinstance(event.body, Call) and (event.role, event.cause) == act]
    return calls[-1].outcome.status if calls else None


def _get_final_view(run: EpisodeRun) -> View:
    view = LifeState.from_events(History(run.events).messages).current_view
    return view if run.result.status == "completed" else replace(view, before=())
