"""The owner's inspection and experiment endpoints. No request can name code to import or a file to read."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabula.agents.members import get_acting_role
from fabula.agents.program.messages import PROGRAM, Requested, Responded
from fabula.agents.registry import get_codec
from fabula.api import inspection
from fabula.api.feedback import FeedbackResult, feedback
from fabula.api.fleet import fleet_status
from fabula.api.interventions import fork
from fabula.bus.errors import BadInput
from fabula.bus.fleet.status import FleetStatus
from fabula.bus.log.events import Call, ToolKind
from fabula.engine import defaults
from fabula.engine.call_records import CallRecord, build_call_record
from fabula.engine.episode_diff import Diff
from fabula.engine.episode_filter import Filter, find_summaries
from fabula.engine.event_views import list_causes, present_event, present_events, present_stored_events
from fabula.engine.logs import load_log
from fabula.engine.message_views import format_prompt
from fabula.engine.results import Result, build_result
from fabula.engine.role_resolver import load_user_code
from fabula.engine.role_states import restore_role_state
from fabula.lab.experiments import attribution, effect, sweep_results
from fabula.lab.experiments.attribution_runner import Attribution
from fabula.lab.life import benchmark
from fabula.lab.studies.storage import locate_episodes
from fabula.replay.comparison import omit_concurrent_members
from fabula.replay.difference import Difference, iter_differences
from fabula.replay.translation import find_event
from fabula.web.context import Caller, HttpError
from fabula.web.endpoints import Endpoint, EpisodeId, Position, ServerSentEvent
from fabula.web.event_rows import EventRow, build_row
from fabula.web.log_stream import follow_log
from fabula.web.user_code import run_with_declarations, validate_interventions, validate_measure
lazy from fabula.lab.experiments import sweep_report_files
lazy from fabula.lab.life import bench_report

LIFE_BENCH = "LifeIssueBench"
_MAX_SEARCHED, _MAX_LISTED, _PAGE_SIZE = 5_000, 200, 100
Count = Annotated[int, Meta(ge=1, le=1_000)]


class EventPage(Struct, frozen=True):
    """`rows` are the events after position `first`. A fork's inherited events have negative positions."""

    result: Result
    first: int
    rows: list[EventRow]
    cast: str


class EventDetail(Struct, frozen=True):
    """`calls` are those of the event's act. `state_change` is the change in its sender's state in that turn."""

    event: Any
    is_message: bool
    causes: list[EventRow]
    calls: list[CallRecord]
    state_change: list[Difference]


class InterventionRequest(Struct, frozen=True):
    """`do` lists interventions in the format of an intervention file. `at` is a turn or an event id.

    `tools` gives the kinds of the `undeclared_tools` of an earlier error response. Other entries are ignored.
    """

    do: tuple[dict[str, Any], ...] = ()
    at: int | str | None = None
    on: str | None = None
    pairs: Count = defaults.EFFECT_PAIRS
    dry_run: bool = False
    tools: dict[str, ToolKind] = {}


class AttributionRequest(Struct, frozen=True):
    on: str | None = None
    budget: Count = defaults.ATTRIBUTION_BUDGET
    tools: dict[str, ToolKind] = {}


class FeedbackRequest(Struct, frozen=True):
    """`about` names traits and events, from the `subjects` of an earlier response."""

    text: str = ""
    about: tuple[str, ...] = ()
    signals: dict[str, float] = {}


class HtmlReport(Struct, frozen=True):
    html: str


async def list_episodes(
    caller: Caller, q: str = "", where: str = "", include_studies: bool = True, include_programs: bool = True
) -> list[Result]:
    """List the newest 200 episodes, of the latest 5,000, whose id, title, status, cast or tags have each word of `q`.

    `where` is a filter, such as `tag.version=3 status=failed`. It searches every episode, and `q` searches its matches.
    With `include_studies` false, participants' stories are omitted, and with `include_programs` false, programs are.
    """
    store = caller.app.runtime.store
    summaries = await find_summaries(store, Filter(where), _MAX_SEARCHED if q.strip() else _MAX_LISTED)
    for episode in () if include_studies else await locate_episodes(store, summaries):
        del summaries[episode]
    words = q.casefold().split()
    matches = []
    for episode, summary in summaries.items():
        tags = " ".join(f"{key}={value}" for key, value in summary.tags.items())
        text = f"{episode} {summary.status} {summary.cast} {list(summary.headline.values())} {tags}".casefold()
        if all(word in text for word in words) and (include_programs or summary.cast != PROGRAM):
            matches.append((episode, summary))
    return [build_result(*match) for match in matches[:_MAX_LISTED]]


async def list_events(caller: Caller, episode: EpisodeId, before: Position | None = None) -> EventPage:
    """List the last 100 events before position `before`, or the end. With `before` 0, list the inherited events."""
    store = caller.app.runtime.store
    episode, summary = await store.find(episode)
    codec = get_codec(summary.cast)
    if before == 0:
        history = await store.read_history(episode, codec)
        first, events = -history.inherited_count, history.events[: history.inherited_count]
    else:
        first, lines = await store.read_page(episode, before, _PAGE_SIZE)
        events = list(map(codec.decode, lines))
    rows = map(build_row, await present_stored_events(store, episode, events))
    return EventPage(build_result(episode, summary), first, list(rows), summary.cast)


async def stream_events(
    caller: Caller, episode: EpisodeId, last_event_id: Position = 0
) -> AsyncIterator[ServerSentEvent]:
    """Stream each event as a row until the episode is completed."""
    store = caller.app.runtime.store
    episode_id, summary = await store.find(episode)

    async def generate_events() -> AsyncIterator[ServerSentEvent]:
        async for update in follow_log(caller, episode, summary, last_event_id):
            events = await present_stored_events(store, episode_id, update.events)
            for position, event in enumerate(events, update.position + 1):
                yield ServerSentEvent(build_row(event), position)
            yield ServerSentEvent({"status": update.summary.status})

    return generate_events()


async def get_event(caller: Caller, episode: EpisodeId, name: str) -> EventDetail:
    """Return the event `name` with its causes, prompts, raw answers, costs and state change."""
    log, _ = await load_log(episode)
    history, changes = log.history, list[Difference]()
    event = find_event(history, name)
    cause = event.id if isinstance(event.body, Requested) else event.cause
    has_calls = history.start.cast != PROGRAM or isinstance(event.body, Requested | Responded)
    act_events = (other for other in history.events if has_calls and (other.role, other.cause) == (event.role, cause))
    calls = [event] if isinstance(event.body, Call) else [other for other in act_events if isinstance(other.body, Call)]
    if get_acting_role(event) == event.role:  # a member has no state of its own
        with suppress(BadInput, KeyError, TypeError):  # the bus has no state, and user code may not be allowed
            turns, user_code = (event.turn - 1, event.turn), load_user_code(caller.app.allow)
            states = [restore_role_state(history, event.role, turn, user_code) for turn in turns]
            changes = list(iter_differences(*states))[:_PAGE_SIZE]
    records = [build_call_record(call, log) for call in omit_concurrent_members(history, event, calls, get_acting_role)]
    if history.start.cast == PROGRAM:
        records = [replace(record, prompt=format_prompt(record.prompt)) for record in records]
    causes = present_events(list_causes(history, event)[-_PAGE_SIZE:], log.paragraphs)
    rows = list(map(build_row, causes))
    return EventDetail(present_event(event, log.paragraphs), event.is_message, rows, records, changes)


async def fork_episode(caller: Caller, episode: EpisodeId, body: InterventionRequest) -> Result:
    """Fork the episode with the interventions, and run the fork to its end."""
    app = caller.app
    run = partial(fork, episode, validate_interventions(app, body.do), at=body.at)
    return await app.run_forking_task(episode, run_with_declarations(app, body.tools, run))


async def diff_episodes(caller: Caller, episode: EpisodeId, other: EpisodeId) -> Diff:
    """Return the first divergence and the differences between `episode` and `other`."""
    return await inspection.diff(episode, other, allow=caller.app.allow)


async def estimate_effect(caller: Caller, episode: EpisodeId, body: InterventionRequest) -> effect.Effect:
    """Estimate the interventions' effect from paired forks. With `dry_run`, only forecast the cost."""
    app = caller.app
    options: dict[str, Any] = {"on": validate_measure(app, body.on), "pairs": body.pairs, "dry_run": body.dry_run}
    run = partial(effect.effect, episode, validate_interventions(app, body.do), at=body.at, **options)
    return await app.run_forking_task(episode, run_with_declarations(app, body.tools, run))


async def attribute_outcome(caller: Caller, episode: EpisodeId, body: AttributionRequest) -> Attribution:
    """Run the Critic to attribute the episode's outcome to its causes."""
    app = caller.app
    run = partial(attribution.attribute, episode, on=validate_measure(app, body.on), budget=body.budget)
    return await app.run_forking_task(episode, run_with_declarations(app, body.tools, run))


async def add_feedback(caller: Caller, episode: EpisodeId, body: FeedbackRequest) -> FeedbackResult:
    """Add the user's feedback to the episode. The server's model interprets `text`."""
    app = caller.app
    coroutine = feedback(episode, body.text, body.signals, about=body.about, model=app.model, config=app.config)
    return await app.run_forking_task(episode, coroutine)


async def get_fleet_status(caller: Caller) -> FleetStatus:
    """Return the workers, their queues, and today's spending."""
    return await fleet_status()


async def list_reports(caller: Caller) -> list[str]:
    """List the report names: the sweeps that the server was started with, and LifeIssueBench."""
    return [*caller.app.sweeps, LIFE_BENCH]


async def get_report(caller: Caller, name: str) -> HtmlReport:
    """Return the report `name` as an HTML page."""
    if name == LIFE_BENCH:
        return HtmlReport(bench_report.render_benchmark_page(await benchmark.life_bench(model="offline", issues=8)))
    if name not in caller.app.sweeps:
        raise HttpError(404, "there is no such report")
    report = await sweep_results.report(caller.app.sweeps[name], config=caller.app.config)
    return HtmlReport(sweep_report_files.render_report_page(report))


ENDPOINTS = [
    Endpoint("GET", "/api/episodes", "episodes", list_episodes),
    Endpoint("GET", "/api/episodes/{episode}/events", "events", list_events),
    Endpoint("GET", "/api/episodes/{episode}/stream", "follow", stream_events),
    Endpoint("GET", "/api/episodes/{episode}/events/{name}", "event", get_event),
    Endpoint("GET", "/api/episodes/{episode}/diff/{other}", "diff", diff_episodes),
    Endpoint("POST", "/api/episodes/{episode}/fork", "fork", fork_episode),
    Endpoint("POST", "/api/episodes/{episode}/effect", "effect", estimate_effect),
    Endpoint("POST", "/api/episodes/{episode}/feedback", "feedback", add_feedback),
    Endpoint("POST", "/api/episodes/{episode}/attribute", "attribute", attribute_outcome),
    Endpoint("GET", "/api/fleet", "fleet", get_fleet_status),
    Endpoint("GET", "/api/reports", "reports", list_reports),
    Endpoint("GET", "/api/reports/{name}", "report", get_report),
]
