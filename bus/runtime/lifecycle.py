"""Opens an episode for running: a new one, a resumed one, or a fork."""

from collections.abc import Iterable, Sequence

from fabula.bus.log.codec import Codec
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Cut, Forked, Intervened, Message, Start, Status, TagsChanged, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.cast import MakeCast
from fabula.bus.runtime.commits import build_injected_events, build_sent_events
from fabula.bus.runtime.episode import Episode, Placement
from fabula.bus.runtime.intervention_queue import read_batches
from fabula.bus.storage import lease
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.keys import generate_episode_id
from fabula.bus.storage.store import Store


async def begin_episode(
    store: Store,
    start: Start,
    inputs: Iterable[Message],
    make_cast: MakeCast,
    budgets: Sequence[Budget] = (),
    name: str = "",
) -> Episode:
    """Create an episode whose turn 0 holds `inputs`. Its id is `name`, or else is generated."""
    cast, factory = await make_cast(start), EventFactory()
    history = History([factory.create_event(body, BUS, 0) for body in (start, *map(cast.codec.round_trip, inputs))])
    return Episode(store, await store.create(name or generate_episode_id(), history), history, cast, make_cast, budgets)


async def resume_episode(store: Store, episode: str, make_cast: MakeCast, budgets: Sequence[Budget] = ()) -> Episode:
    store.require_safe()
    token = await lease.claim(store, episode)
    try:
        batches = await read_batches(store, episode)
        resumed = await open_claimed_episode(store, episode, token, Codec(), make_cast, budgets, bool(batches))
        resumed.mark_resumed()  # even if the process died before it logged a status
        return resumed
    except BaseException:
        await store.appender.release(episode, token)
        raise


async def open_claimed_episode(
    store: Store,
    episode: str,
    token: str,
    codec: Codec,
    make_cast: MakeCast,
    budgets: Sequence[Budget],
    has_interventions: bool,
    placement: Placement | None = None,
) -> Episode:
    """Open an episode whose lease `token` holds. The cast's codec decodes any body whose type `codec` lacks."""
    history = await store.read_history(episode, codec)
    journal = Journal(store.appender, episode, token, (), history.stored_count)  # from here on it renews the lease
    try:
        cast = await make_cast(history.get_start())
        history = history.decode_with(cast.codec)
        journal.load_history(history.events)
        journal.has_interventions = has_interventions
        return Episode(store, journal, history, cast, make_cast, budgets, placement)
    except BaseException:
        store.appender.unregister_journal(journal)
        raise


async def log_status(
    store: Store, episode: str, token: str, status: Status | ToolsDeclared, finished_request_id: str = ""
) -> None:
    """Log `status` without loading the episode's actors, then release the lease that `token` holds."""
    history, head = await store.read_history(episode, Codec()), (await store.read_heads([episode]))[episode]
    journal = Journal(store.appender, episode, token, (), history.stored_count)
    journal.summary, journal.finished_request_id = head.summary, finished_request_id
    journal.append([EventFactory(history.events).create_event(status, BUS, head.summary.turn)])
    await journal.close()


async def log_record(store: Store, episode: str, record: ToolsDeclared) -> None:
    """Log `record` in an episode that no process is running."""
    store.require_safe()
    await log_status(store, episode, await lease.claim(store, episode), record)


def build_fork_history(
    parent_id: str,
    parent: History,
    cut: Cut,
    records: Sequence[Intervened | ToolsDeclared | TagsChanged],
    *,
    is_sample: bool = False,
) -> History:
    """Return the history of a fork before any of its acts has run."""
    stops = tuple((role, cause, count) for (role, cause), count in parent.stops.items())
    factory = EventFactory(
        event for event in parent.events if event.role == BUS and not isinstance(event.body, TagsChanged)
    )
    bodies = (Forked(parent_id, parent.stored_count, cut, stops, is_sample), *records)
    return parent.build_fork([factory.create_event(body, BUS, cut.turn) for body in bodies])


async def fork_episode(
    store: Store, parent: History, history: History, make_cast: MakeCast, budgets: Sequence[Budget] = (), name: str = ""
) -> Episode:
    """Store and open the fork whose `history` came from `build_fork_history`."""
    forked: Forked = history.events[history.fork_index].body
    cast = await make_cast(history.get_start())
    history = history.decode_with(cast.codec)
    if not history.messages:
        # The cut precedes every message, so the initial inputs are sent again, for interventions to apply to.
        factory, inputs = EventFactory(history.events), _list_initial_inputs(parent.decode_with(cast.codec))
        events = build_sent_events(history.interventions, factory, inputs, BUS, 0, 0, None)
        history = history.with_events(events + build_injected_events(history.interventions, factory, cast.codec, 0))
    journal = await store.create(name or generate_episode_id(forked.parent), history)
    return Episode(store, journal, history, cast, make_cast, budgets)


def _list_initial_inputs(history: History) -> list[Message]:
    inputs = [event.body for event in history.messages if event.turn == 0 and event.role == BUS]
    # Injected messages come last, and the fork inherits their interventions.
    return inputs[: len(inputs) - len(history.interventions.list_injections(0))]
