"""A story's settings, which its `Start` event stores."""

from typing import Annotated

from msgspec import Meta, Struct

from fabula.policies.story.pacing import PacingRules
from fabula.scenarios.persona import Turns


class StoryOptions(Struct, frozen=True):
    """The `[story]` table of fabula.toml."""

    turns: Turns = 14
    intake: bool = False
    recent_exchanges: Annotated[int, Meta(ge=1, le=50)] = 6
    summary_every: Annotated[int, Meta(ge=1, le=50)] = 3
    artifact_every: Annotated[int, Meta(ge=1)] = 3


class StorySettings(StoryOptions, frozen=True):
    pacing: PacingRules = PacingRules()
    person_plays: bool = False

    @property
    def benchmark(self) -> bool:
        return self.pacing.profile == "benchmark"
