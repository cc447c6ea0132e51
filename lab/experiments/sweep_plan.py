"""Expands a sweep file into its episodes.

An episode's id is a digest of everything that determines it, so a sweep finds its episodes without storing any state.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabula.agents.kind import MAX_SEED, STORY
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF
from fabula.agents.story.kind import build_story_start
from fabula.agents.story.personas import resolve_persona
from fabula.agents.user_code import is_code_reference
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start
from fabula.bus.log.requests import compute_key
from fabula.bus.storage.store import Store
from fabula.engine.config import Config, validate_role
from fabula.engine.content_ids import compute_fork_id, get_identity_fields, list_endpoint_ids
from fabula.engine.role_resolver import RoleResolver
from fabula.lab.experiments.sweep_report import SweepCell
from fabula.scenarios import documents
from fabula.scenarios.conversion import convert
from fabula.scenarios.persona import Persona, Turns, list_builtin_personas

MAX_EPISODES = 20_000
_TESTED_ROLES = ("architect", "narrator", "memory", "planning", "artifact")


class Design(Struct, frozen=True, kw_only=True):
    name: str = ""
    models: Annotated[tuple[str, ...], Meta(min_length=1, max_length=200)]
    judges: Annotated[tuple[str, ...], Meta(min_length=1, max_length=20)]
    user: str = ""
    personas: Annotated[tuple[str, ...], Meta(max_length=1_000)] = ()
    repeats: Annotated[int, Meta(ge=1, le=1_000)] = 1
    turns: Turns | None = None
    seed: Annotated[int, Meta(ge=0, le=MAX_SEED // 2)] = 0
    variants: Annotated[dict[str, dict[str, str]], Meta(max_length=20)] = {}


SweepSource = str | Path | Mapping[str, Any]
type _Actors = dict[str, str]  # by role


class PlannedStory(NamedTuple):
    """A variant is a fork of the full cast's story, and a verdict is a fork of the story that it scores."""

    cell: SweepCell
    start: Start
    persona: Persona
    use: _Actors
    verdicts: dict[str, str]  # the forks' ids, by judge
    variants: list[PlannedStory]


class SweepPlan:
    """The episodes of a sweep. Their ids include their models' servers, except those in `format_1_ids`.

    Format 1 derived ids without the servers, and did not record them. None stands for every id.
    """

    def __init__(self, source: SweepSource, config: Config, format_1_ids: Container[str] | None = ()) -> None:
        self._source, self._format_1_ids = source, format_1_ids
        self.ids_without_servers: set[str] = set()
        path, is_file = Path("sweep" if isinstance(source, Mapping) else source), not isinstance(source, Mapping)
        with reraise_as_bad_input():
            design = documents.load_document(path, Design) if is_file else convert(source, Design, "the sweep")
        self.design, self.name, self.config, self._path = design, design.name or path.stem, config, path
        self._resolver = RoleResolver(config, None)
        model_fields = {"models": design.models, "judges": design.judges, "user": (design.user,) if design.user else ()}
        for field, names in model_fields.items():
            self._require_distinct(field, (config.resolve_endpoint(name, f"{path}: {field}") for name in names))
        if not design.user and len(design.models) > 1:
            raise BadInput(f"{path}: the field 'user' is missing; name the one model that plays all the personas")
        model_names = (*design.models, *design.judges)
        self.model_ids = {name: config.resolve_endpoint(name, str(path))[1].model for name in model_names}
        personas = [resolve_persona(self._locate_persona(name)) for name in design.personas or list_builtin_personas()]
        self._require_distinct("personas", (persona.id for persona in personas))
        count = len(design.models) * len(personas) * design.repeats * (1 + len(design.variants))
        if count > MAX_EPISODES:
            raise BadInput(f"{path} defines {count:,} episodes, and the limit is {MAX_EPISODES:,}; split it")
        cells = product(range(design.repeats), personas, design.models)
        self.stories = [self._plan_story(model, persona, repeat) for repeat, persona, model in cells]

    @property
    def all_stories(self) -> list[PlannedStory]:
        return [member for story in self.stories for member in (story, *story.variants)]

    async def match_stored(self, store: Store) -> SweepPlan:
        """Return a plan that includes the episodes of this sweep which are stored under format 1's ids."""
        stored = await store.read_summaries(sorted(SweepPlan(self._source, self.config, None).ids_without_servers))
        return SweepPlan(self._source, self.config, stored.keys()) if stored else self

    def build_judge_start(self, judge: str) -> Start:
        return Start(cast=STORY, roles={"judge": self._resolver.resolve_role(get_kind(STORY), "judge", judge)})

    def _plan_story(self, model: str, persona: Persona, repeat: int) -> PlannedStory:
        design, resolver = self.design, RoleResolver(self.config, model)
        tested_roles = [role for role in _TESTED_ROLES if (self.config.get_role(role).actor or "").lower() != OFF]
        use = dict.fromkeys(tested_roles, model) | {"user": design.user or design.models[0], "judge": OFF}
        turns = design.turns or persona.end_condition.max_user_turns
        start = build_story_start(resolver, use, design.seed + repeat, person_plays=False, turns=turns)
        # A failed judge must stop, not fall back, so that the next run retries it.
        judge = replace(start.roles["judge"], supervision=replace(start.roles["judge"].supervision, then="stop"))
        start = replace(start, roles=start.roles | {"judge": judge})
        episode = self._select_id(lambda fields: compute_key(fields, persona)[:12], get_identity_fields(start), start)
        cell, variants = SweepCell(model, persona.id, repeat, "", episode), []
        for name, actors in design.variants.items():
            changes, fork_start = self._resolve_variant(name, actors, model, start)
            fork_id = self._select_id(partial(compute_fork_id, episode), get_identity_fields(fork_start), fork_start)
            fork_cell, verdicts = cell._replace(variant=name, episode=fork_id), self._compute_verdict_ids(fork_id)
            variants.append(PlannedStory(fork_cell, fork_start, persona, changes, verdicts, []))
        self._require_distinct("variants", (variant.cell.episode for variant in variants))
        return PlannedStory(cell, start, persona, {}, self._compute_verdict_ids(episode), variants)

    def _resolve_variant(self, name: str, use: _Actors, model: str, start: Start) -> tuple[_Actors, Start]:
        source, resolver = f"{self._path}: variants.{name}", RoleResolver(self.config, model)
        allowed_roles, roles = [role for role in start.roles if role != "judge"], dict(start.roles)
        changes = {validate_role(role, source, allowed_roles): actor for role, actor in use.items()}
        if any(map(is_code_reference, changes.values())):
            raise BadInput(f"{source}: a file cannot cause an import; compare your own code with `fabula ablate`")
        try:
            for role, actor in changes.items():
                roles[role] = resolver.resolve_role(get_kind(STORY), role, actor, start.roles[role])
        except BadInput as error:
            raise BadInput(f"{source}: {error}") from None
        fork_start = replace(start, roles=roles)
        if not name.strip() or get_identity_fields(fork_start) == get_identity_fields(start):
            raise BadInput(f"{source}: it has no name, or is the full cast; write it like no_memory: {{memory: off}}")
        return changes, fork_start

    def _compute_verdict_ids(self, episode: str) -> dict[str, str]:
        derive_id = partial(compute_fork_id, episode)
        return {judge: self._select_id(derive_id, *identity) for judge, identity in self._judge_identities.items()}

    @cached_property
    def _judge_identities(self) -> dict[str, tuple[object, Start]]:
        return {
            judge: (self._resolver.resolve_model("judge", judge), self.build_judge_start(judge))
            for judge in self.design.judges
        }

    def _select_id(self, derive_id: Callable[[object], str], identity: object, start: Start) -> str:
        episode = derive_id(identity)
        if not (endpoint_ids := list_endpoint_ids(start, self.config)):
            return episode
        if self._format_1_ids is not None and episode not in self._format_1_ids:
            return derive_id((identity, endpoint_ids))
        self.ids_without_servers.add(episode)
        return episode

    def _locate_persona(self, persona: str) -> str | Path:
        return self._path.parent / persona if Path(persona).suffix else persona

    def _require_distinct(self, field: str, items: Iterable[object]) -> None:
        if len(values := list(items)) > len(set(values)):
            raise BadInput(f"{self._path}: {field}: two of them are the same; keep one")
