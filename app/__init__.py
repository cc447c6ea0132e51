"""Long LLM episodes as actors on a Redis log that can be resumed, inspected and replayed.

The functions here are blocking. `fabula.aio` has their async equivalents.
"""

import typing as _typing

import fabula.bus.code.import_times
import fabula.replay
from fabula.bus.code.callable_modules import make_callable as _make_callable

# Every import is lazy, so that the command line starts quickly.
lazy import fabula.aio as aio  # noqa: F401
lazy import fabula.do as do  # noqa: F401
lazy import fabula.life as life  # noqa: F401
lazy import fabula.testing as testing  # noqa: F401
lazy from fabula.agents.command import Command as Command
lazy from fabula.agents.measures import Trial as Trial, measure as measure
lazy from fabula.agents.models.model import Prompt as Prompt
lazy from fabula.agents.program.interception import role as role
lazy from fabula.agents.rubric_judge import judge as judge
lazy from fabula.agents.story_actor import StoryActor as StoryActor
lazy from fabula.agents.tools.actor_calls import call_tool as call_tool
lazy from fabula.agents.tools.declaration import tool as tool
lazy from fabula.agents.tools.records import ToolCall as ToolCall
lazy from fabula.blocking import (
    PlayerSession as PlayerSession,
    Story as Story,
    ablate as ablate,
    archive as archive,
    artifact as artifact,
    attribute as attribute,
    backup as backup,
    calibrate as calibrate,
    call as call,
    check as check,
    compare as compare,
    delete as delete,
    diff as diff,
    effect as effect,
    export_log as export_log,
    feedback as feedback,
    fleet as fleet,
    fleet_status as fleet_status,
    fork as fork,
    forks as forks,
    import_log as import_log,
    intervene as intervene,
    life_bench as life_bench,
    life_compile as life_compile,
    life_credit as life_credit,
    life_export as life_export,
    life_failures as life_failures,
    life_labels as life_labels,
    life_play as life_play,
    life_play_on as life_play_on,
    life_repair as life_repair,
    life_reviews as life_reviews,
    life_train as life_train,
    ls as ls,
    pause as pause,
    play as play,
    play_on as play_on,
    rank as rank,
    reask as reask,
    record as record,
    report as report,
    restore as restore,
    resume as resume,
    run as run,
    run_cast as run_cast,
    run_team as run_team,
    serve as serve,
    show as show,
    state as state,
    study as study,
    sweep as sweep,
    tag as tag,
    tail as tail,
    verify as verify,
    why as why,
    worker as worker,
)
lazy from fabula.bus.errors import BadInput as BadInput, FabulaError as FabulaError, UndeclaredTools as UndeclaredTools
lazy from fabula.bus.log.events import Event as Event, Message as Message
lazy from fabula.bus.runtime.actor import Actor as Actor
lazy from fabula.bus.runtime.context import Context as Context
lazy from fabula.engine.episode_filter import Filter as Filter
lazy from fabula.engine.results import Result as Result, Scores as Scores
lazy from fabula.scenarios.persona import Persona as Persona

if _typing.TYPE_CHECKING:
    from fabula.blocking import verify as replay  # noqa: F401
else:
    _make_callable(fabula.replay, lambda: verify)  # `replay` is also a package

__all__ = [name for name in dir() if name[0] != "_" and name not in ("fabula", "bus")]
