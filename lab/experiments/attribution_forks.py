"""Plans, checks and runs the forks of one attribution."""

import secrets
from collections.abc import Mapping, Sequence

from fabula.agents.critic import Replay
from fabula.agents.kind import UserMode
from fabula.agents.measures import Utility
from fabula.agents.registry import get_kind
from fabula.agents.user_code import UserCode, is_code_reference
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Intervened, ToolsDeclared
from fabula.bus.log.requests import compute_key
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.config import Config
from fabula.engine.cut_point import CutPoint
from fabula.engine.fork_plan import ForkPlan, ForkRequest, plan_fork
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.runtime import Runtime
from fabula.replay.effect import derive_sample_number
from fabula.replay.interventions import Intervention


class ReplayForks:
    """`refusal` is the error of a fork that was refused, which would otherwise appear as the Critic's failure."""

    def __init__(
        self,
        runtime: Runtime,
        log: ExportedLog,
        config: Config,
        user_code: Mapping[str, UserCode],
        on: str | Utility | None,
        seed: int,
        max_calls: int | None,
        user: UserMode,
        declared: ToolsDeclared,
    ) -> None:
        self.runtime, self.log, self.user_code, self.user, self.declared = runtime, log, user_code, user, declared
        self.kind, self.runner = get_kind(log.history.start.cast), BatchRunner(runtime, config, user_code, max_calls)
        self.measure = resolve_measure(on, self.kind, config)
        self.refusal: BadInput | None = None
        self._config, self._seed = config, seed
        # User code may have changed, so a random version prevents the reuse of recorded replays that ran it.
        is_user_measure = on and is_code_reference(on) and not self.measure.model
        self._version = secrets.token_hex(8) if user_code or is_user_measure else ""

    def plan_fork(
        self, interventions: Sequence[Intervention], at: CutPoint | int | None, dropped: Sequence[str] = ()
    ) -> ForkPlan:
        request = ForkRequest(
            interventions, at, self.user, is_measured=True, dropped_interventions=tuple(dropped), declared=self.declared
        )
        plan = plan_fork(self.log, request, self._config, self.user_code)
        self.measure.check_cast(plan.treatment.final_start)
        self._version = self._version or (secrets.token_hex(8) if plan.adds_user_code else "")
        return plan

    def compute_method_key(self, *parts: object) -> str:
        """A judge's name has only its rubric, so the key also includes its model."""
        judge_models = [self.measure.model] if self.measure.model else []
        return compute_key(parts, self.measure.name, self._config.utility, self._seed, self._version, *judge_models)

    def get_sample_number(self, replay_index: int) -> int:
        return derive_sample_number(self.log.history, replay_index, self._seed)

    async def run_fork(self, plan: ForkPlan, records: Sequence[Intervened], sample: int | None) -> EpisodeRun:
        try:
            return await self.runner.run_fork(plan, records, sample)
        except BadInput as error:
            self.refusal = error
            raise

    async def evaluate_run(self, run: EpisodeRun) -> Replay:
        arm = await self.runner.evaluate(run, self.measure)
        return Replay(arm.episode, arm.utility, arm.failure)
