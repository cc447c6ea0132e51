"""Starts and stops the web app."""

import os
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec import Struct

from fabula.agents.story.kind import build_story_start
from fabula.agents.validation import ensure_list
from fabula.bus.errors import BadInput
from fabula.engine import defaults
from fabula.engine.config import Config, ConfigSource, load_config
from fabula.engine.launcher import Launcher
from fabula.engine.role_resolver import AllowedCode, RoleResolver, load_user_code
from fabula.engine.runtime import Runtime, open_runtime
from fabula.lab.studies import stored_design
from fabula.lab.studies.design import Study, load_study
from fabula.lab.studies.links import WEB_TOKEN_KEY
from fabula.lab.studies.participants import ParticipantRegistry
from fabula.web.context import AppState
lazy from fabula.web.application import run_http_server

_MIN_TOKEN_LENGTH = 20


class ServerInfo(Struct, frozen=True):
    """`link` opens the app as its owner. `studies` has each participant's link."""

    url: str
    token: str
    link: str
    studies: dict[str, list[str]]


@asynccontextmanager
async def serve(
    port: int = defaults.WEB_PORT,
    *,
    host: str = defaults.WEB_HOST,
    allow_hosts: Iterable[str] = (),
    model: str | None = None,
    studies: Iterable[str | Path] = (),
    sweeps: Iterable[str | Path] = (),
    allow: AllowedCode = (),
    config: ConfigSource = None,
) -> AsyncIterator[ServerInfo]:
    """Serve the web app on `host` and `port` (0 for any free port), and yield its URL, token and links.

    `allow_hosts` lists other accepted Host names. `model` is the model for new episodes. `studies` are study files to
    run, and `sweeps` are sweep files whose reports to offer. `allow` lists the user code that the owner's forks and
    measures may run. `config` is the configuration or its path. Exiting the context pauses the open episodes. Raise
    BadInput if an argument is invalid or the port cannot be bound.
    """
    loaded_config, loaded_studies = load_config(config), [load_study(Path(path)) for path in ensure_list(studies)]
    if len({study.design.name for study in loaded_studies}) < len(loaded_studies):
        raise BadInput("two studies have the same name; rename one")
    allowed_code = [allow] if isinstance(allow, Mapping) else ensure_list(allow)
    load_user_code(allowed_code)  # so that an invalid reference fails at startup
    async with open_runtime() as runtime:
        start = build_story_start(RoleResolver(loaded_config, model), {}, 0, person_plays=True)
        await Launcher(runtime, loaded_config, {}).check_casts([start])
        study_config = stored_design.remove_role_models(loaded_config)
        registries = {study.design.name: await _open_study(runtime, study_config, study) for study in loaded_studies}
        sweep_paths = {path.name: path for path in map(Path, ensure_list(sweeps))}
        token = await _load_token(runtime)
        state = AppState(runtime, token, model, config, study_config, registries, sweep_paths, allowed_code)
        async with run_http_server(state, host, port, ensure_list(allow_hosts)) as url:
            links = {name: [f"{url}/#token={token}" for token in await state.list_tokens(name)] for name in registries}
            yield ServerInfo(url, state.token, f"{url}/#token={state.token}", links)


async def _open_study(runtime: Runtime, config: Config, study: Study) -> ParticipantRegistry:
    source, models = f"study {study.design.name}", study.design.models
    for model in filter(None, models):  # so that the error for an unknown model names the study, not `model=`
        config.resolve_endpoint(model, source)
    try:
        starts = [stored_design.build_start(study, model, config) for model in models]
        await Launcher(runtime, config, {}).check_casts(starts)
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None
    study = await stored_design.reconcile_design(runtime.store, stored_design.resolve_arms(study, config))
    return ParticipantRegistry(runtime.store, study)


async def _load_token(runtime: Runtime) -> str:
    """Return FABULA_TOKEN, or else a token that is stored in Redis so that links survive a restart."""
    if env_token := os.environ.get("FABULA_TOKEN", "").strip():
        is_url_safe = env_token.isascii() and env_token.replace("-", "").replace("_", "").isalnum()
        if len(env_token) < _MIN_TOKEN_LENGTH or not is_url_safe:
            raise BadInput(f"FABULA_TOKEN must be at least {_MIN_TOKEN_LENGTH} letters, digits, - or _")
        return env_token
    set_if_absent = ("SET", WEB_TOKEN_KEY, secrets.token_urlsafe(24), "NX")
    _, token = await runtime.store.connection.call(set_if_absent, ("GET", WEB_TOKEN_KEY))
    return str(token.decode())
