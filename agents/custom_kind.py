"""An episode whose roles and actors are all the user's."""

import re
from collections.abc import Sequence
from typing import Any

from fabula.agents.custom_inputs import build_inputs
from fabula.agents.kind import CUSTOM, EpisodeKind, Resolver, StartRequest, validate_seed
from fabula.agents.measures import Measure
from fabula.agents.story.kind import StoryKind
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change
from fabula.bus.log.events import BUS, EPILOGUE, Intervened, Message, Start
from fabula.bus.log.history import History
from fabula.policies.life.outcomes import Weights


class CustomKind(EpisodeKind):
    """Its actors may send a story's messages, so a story's measures and `world` intervention apply."""

    name = CUSTOM

    def build_start(self, resolver: Resolver, request: StartRequest) -> tuple[Start, list[Message]]:
        if not request.use:
            raise BadInput("`actors=` has no roles; give at least one")
        for role in request.use:
            if not (isinstance(role, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", role)) or role in (BUS, EPILOGUE):
                raise BadInput(f"{role!r} cannot name a role; use a-z, digits and _, and not {BUS} or {EPILOGUE}")
        roles = {role: self.resolve_role(resolver, role, actor) for role, actor in request.use.items()}
        actors = [resolver.user_code[spec.actor] for spec in roles.values() if spec.actor in resolver.user_code]
        inputs = build_inputs(request.scenario, actors)
        return Start(cast=CUSTOM, seed=validate_seed(request.seed), roles=roles), inputs

    def list_measures(self, weights: Weights) -> list[Measure]:
        return StoryKind().list_measures(weights)

    def translate_world(
        self, history: History, earlier: Sequence[Intervened], values: dict[str, Any], turn: int
    ) -> Change:
        return StoryKind().translate_world(history, earlier, values, turn)
