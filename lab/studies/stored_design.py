"""Resolves a study's arms, stores its design when it starts, and checks later edits against that."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict, replace

from fabula.agents.kind import StartRequest
from fabula.agents.models.credentials import compute_endpoint_id, get_base_url
from fabula.agents.roles import get_model
from fabula.agents.story.kind import build_story_start
from fabula.agents.story.player import build_brief
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start
from fabula.bus.storage.store import Store
from fabula.engine.config import Config
from fabula.engine.role_resolver import RoleResolver
from fabula.lab.studies.design import Arm, Study
from fabula.lab.studies.storage import get_study_key, index_episodes, read_participants

STUDY_ROLES = {"judge": "off"}
_FIELD = "study"


def remove_role_models(config: Config) -> Config:
    """Return `config` without its `[roles.NAME] model` settings, which would override an arm's model."""
    return replace(config, roles={name: replace(role, model=None) for name, role in config.roles.items()})


def build_start(study: Study, model: str, config: Config) -> Start:
    """Return the head of the log of a story that `model` tells in `study`."""
    return build_story_start(
        RoleResolver(config, model), STUDY_ROLES, 0, person_plays=True, turns=study.design.turns, intake=False
    )


def build_request(study: Study, about: str, boundaries: Sequence[str]) -> StartRequest:
    """Return the request for a participant's story. Raise BadInput if `about` or `boundaries` is invalid."""
    build_brief(about, {"boundaries": boundaries})
    return StartRequest(about, 0, STUDY_ROLES, {"boundaries": boundaries, "turns": study.design.turns, "intake": False})


def resolve_arms(study: Study, config: Config) -> Study:
    return replace(study, arms={model: _describe_arm(study, model, config) for model in study.design.models})


async def read_design(store: Store, name: str) -> Study | None:
    (encoded,) = await store.connection.call(("HGET", _get_design_key(name), _FIELD))
    return msgspec.json.decode(encoded, type=Study) if encoded else None


async def start_study(store: Store, study: Study) -> None:
    """Store the design unless one is stored. Raise BadInput if another server has stored one that conflicts."""
    await store.connection.call(("HSETNX", _get_design_key(study.design.name), _FIELD, msgspec.json.encode(study)))
    await check_design(store, study)


async def check_design(store: Store, study: Study) -> None:
    """Raise BadInput if the stored design, if there is one, conflicts with `study`."""
    (await read_design(store, study.design.name) or study).apply_edit(study)


async def reconcile_design(store: Store, loaded: Study) -> Study:
    """Return the design to serve, given the one `loaded` from its file, and store it if the study has started."""
    name = loaded.design.name
    stored, participants = await read_design(store, name), await read_participants(store, name)
    if not (stored or participants.tasks):
        return loaded
    study = stored.apply_edit(loaded) if stored else await check_stored_labels(store, loaded)
    if (last := max(participants.tasks, default=0)) >= study.design.participants:
        raise BadInput(f"study {name}: participant {last} has consented, so `participants` must be at least {last + 1}")
    if not stored:
        await index_episodes(store, name)
    if study != stored:
        await store.connection.call(("HSET", _get_design_key(name), _FIELD, msgspec.json.encode(study)))
    return study


async def check_stored_labels(store: Store, loaded: Study) -> Study:
    """Return `loaded`, for a study with no stored design. Raise BadInput if the stored answers do not fit it."""
    name = loaded.design.name
    for participant, tasks in (await read_participants(store, name)).tasks.items():
        for task in tasks:
            if task.subject not in loaded.pairs if loaded.pairs else task.preferred:
                raise BadInput(
                    f"study {name} has an answer about {task.subject!r}, which is not in its `pairs`; "
                    "restore the files that it started with, or give the study a new `name`"
                )
        if loaded.pairs and not loaded.matches_pair_order(participant, tasks):
            raise BadInput(
                f"study {name}: participant {participant} labelled pairs in an order that {loaded.design.pairs} does "
                "not give, so `pairs` is another sheet; restore the one that it started with, or give the study a "
                "new `name`"
            )
    return loaded


def _get_design_key(name: str) -> str:
    return f"{get_study_key(name)}:design"


def _describe_arm(study: Study, model: str, config: Config) -> Arm:
    """Timeouts, retries, prices and limits are omitted, so that they can change during a study."""
    start, (_, endpoint) = build_start(study, model, config), config.resolve_endpoint(model, "models")
    arm: Arm = {"model": endpoint.model, "base_url": f"digest {compute_endpoint_id(get_base_url(endpoint))}"}
    arm |= {f"story.{name}": value for name, value in start.settings.items() if name != "pacing"}
    arm |= {f"pacing.{name}": value for name, value in start.settings["pacing"].items()}
    for role, spec in start.roles.items():
        options = asdict(choice) if (choice := get_model(spec)) else {}
        arm |= {f"roles.{role}.{name}": value for name, value in ({"actor": spec.actor} | options).items()}
    return msgspec.json.decode(msgspec.json.encode(arm), type=Arm)  # so that it compares equal to its stored form
