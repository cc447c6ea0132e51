"""A trained policy in the Planning role. Its decisions are recorded calls, so a replay needs no checkpoint."""

import asyncio
import hashlib
from importlib.util import find_spec
from pathlib import Path

import msgspec

from fabula.agents.life import messages as m
from fabula.agents.life.planning import Policy, build_proposal
from fabula.agents.life.state import LifeState
from fabula.agents.roles import Checkpoint
from fabula.bus.errors import BadInput, Blocked
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request, compute_key
from fabula.bus.runtime.context import Context
from fabula.policies.life.view import Action, Decide, View
lazy from fabula.agents.life.scorers.checkpoint import load_scorers

FILE_NAME = "policy.safetensors"


class TrainedPolicy(Policy):
    checkpoint: Checkpoint
    _decide: Decide | None = None

    def decide(self, view: View) -> Action:
        self._decide = self._decide or load_policy(self.checkpoint)
        return self._decide(view)

    async def propose_plan(self, state: LifeState, context: Context) -> m.PlanProposed:
        view = state.current_view

        async def send(_key: str) -> Outcome:
            try:
                return Outcome("ok", msgspec.json.encode(await asyncio.to_thread(self.decide, view)).decode())
            except BadInput as error:
                raise Blocked(str(error)) from None

        request = Request(f"trained/{self.checkpoint.digest}", options={"view": compute_key(view)})
        outcome = await context.call("decide", request, send, reuse="tree")
        return build_proposal(msgspec.json.decode(outcome.text, type=Action), view)


def require_train_extra() -> None:
    if missing := [name for name in ("torch", "peft", "safetensors") if not find_spec(name)]:
        raise BadInput(f"training needs {missing[0]}; run `make train`, or pip install '/path/to/fabula[train]'")


def find_checkpoint(directory: str | Path) -> Checkpoint:
    path = Path(directory).expanduser().resolve() / FILE_NAME
    if not path.is_file():
        subdirectories = sorted(str(match.parent) for match in Path(directory).glob(f"*/{FILE_NAME}"))
        hint = " or ".join(subdirectories) or "the output directory of `fabula life train`"
        raise BadInput(f"{directory} does not contain {FILE_NAME}; give {hint}")
    with path.open("rb") as file:
        return Checkpoint(str(path.parent), hashlib.file_digest(file, "sha256").hexdigest()[:16])


def load_policy(checkpoint: Checkpoint) -> Decide:
    require_train_extra()
    if find_checkpoint(checkpoint.folder).digest != checkpoint.digest:
        hint = 'fork with `use={"planning": "trained/DIRECTORY"}`'
        raise BadInput(f"the policy in {checkpoint.folder} no longer has the logged digest {checkpoint.digest}; {hint}")
    return load_scorers(Path(checkpoint.folder, FILE_NAME), checkpoint.digest).decide
