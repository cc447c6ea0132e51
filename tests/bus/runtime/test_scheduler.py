import asyncio
import random

from hypothesis import given, strategies as st

from fabula.bus.log.event_ids import EventFactory, get_output_position
from fabula.bus.log.events import BUS, Handled, Message
from fabula.bus.log.history import History
from fabula.bus.log.requests import compute_key
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.restoration import restore_scheduler, restore_state
from fabula.bus.runtime.scheduler import Scheduler
from support.actors import Done, Go, Next, build_test_cast, run_cast


class Red(Message, frozen=True):
    text: str


class Green(Message, frozen=True):
    text: str


class Blue(Message, frozen=True):
    text: str


class TurnStart(Message, frozen=True):
    opens_turn = True

    text: str


MESSAGE_TYPES = [Red, Green, Blue, TurnStart]
type_subsets = st.lists(st.sampled_from(MESSAGE_TYPES), unique=True, max_size=3).map(tuple)
role_declarations = st.lists(st.tuples(type_subsets, type_subsets, type_subsets), min_size=2, max_size=5)


class HashingActor(Actor):
    """Hashes the sequence of received messages into its state, and sends that hash."""

    initial = ("", 0)

    def __init__(self, hears, acts_on, sends):
        self.hears, self.acts_on, self.sends = hears, (Go, *acts_on), sends

    def remember(self, state, message):
        return (compute_key(state[0], message), state[1] + 1)

    def generate_messages(self, state):
        rng = random.Random(state[0])
        return [message_type(state[0]) for message_type in self.sends if state[1] < 12 and rng.random() < 0.7]


def simulate_episode(cast, rng, log=None, stop_after=None):
    """Finish acts in an order drawn from `rng`, to simulate random call latencies. Return the log."""
    log = list(log or [EventFactory().create_event(body, BUS, 0) for body in (cast.start, Go())])
    scheduler, event_factory, running, finished_count = restore_scheduler(History(log), cast), EventFactory(log), [], 0
    while finished_count != stop_after:
        for act in scheduler.start_ready():
            act.instance.drain_inbox(act.rank)
            running.append((act, act.instance.actor.generate_messages(act.instance.state)))
        if not running:
            assert not scheduler.unfinished, "deadlock"
            break
        act, messages = running.pop(rng.randrange(len(running)))
        outputs = [
            event_factory.create_event(
                message, act.instance.role, *get_output_position(messages, act.event), act.event.id
            )
            for message in messages
        ]
        scheduler.finish(act, outputs)
        log += outputs or [event_factory.create_record(Handled(), act.instance.role, act.event)]
        for event in outputs:
            scheduler.deliver(event)
        finished_count += 1
    return log


def get_messages_and_states(cast, log):
    history = History(log)
    return [(event.id, event.body) for event in history.messages], [
        restore_state(history, cast, role) for role in cast.actors
    ]


@given(role_declarations, st.integers(), st.integers(0, 20))
def test_result_is_independent_of_act_timing_and_resume_point(declarations, seed, crash_after):
    cast = build_test_cast(
        **{f"actor{index}": HashingActor(*declaration) for index, declaration in enumerate(declarations)}
    )
    expected = get_messages_and_states(cast, simulate_episode(cast, random.Random(0)))
    assert get_messages_and_states(cast, simulate_episode(cast, random.Random(seed))) == expected
    partial_log = simulate_episode(cast, random.Random(seed + 1), stop_after=crash_after)
    assert get_messages_and_states(cast, simulate_episode(cast, random.Random(seed + 2), partial_log)) == expected


def get_ready_roles(cast, *positioned_bodies):
    scheduler, event_factory = Scheduler(cast), EventFactory()
    for body, turn, step in positioned_bodies:
        scheduler.deliver(event_factory.create_event(body, BUS, turn, step))
    return {act.instance.role for act in scheduler.start_ready()}


def test_act_waits_only_for_earlier_acts_whose_output_can_reach_it():
    cast = build_test_cast(
        upstream=HashingActor((), (Red,), (Green,)),
        unrelated=HashingActor((), (Red,), (Blue,)),
        downstream=HashingActor((Green,), (TurnStart,), ()),
    )
    assert get_ready_roles(cast, (Red(""), 0, 1), (TurnStart(""), 1, 0)) == {"upstream", "unrelated"}
    cast = build_test_cast(
        unrelated=HashingActor((), (Red,), (Blue,)), downstream=HashingActor((Green,), (TurnStart,), ())
    )
    assert get_ready_roles(cast, (Red(""), 0, 1), (TurnStart(""), 1, 0)) == {"unrelated", "downstream"}


def test_input_for_a_future_turn_is_deferred():
    cast = build_test_cast(reader=HashingActor((), (Red,), ()))
    assert get_ready_roles(cast, (Red(""), 1, 0)) == set()
    assert get_ready_roles(cast, (Red(""), 1, 0), (Next(), 1, 0)) == {"reader"}


async def test_actors_that_receive_the_same_message_run_concurrently(store):
    barrier = asyncio.Barrier(3)

    class BarrierActor(Actor):
        acts_on, sends = (Go,), (Done,)

        async def act(self, state, message, context):
            await barrier.wait()
            return [Done()]

    assert (await run_cast(store, build_test_cast(a=BarrierActor(), b=BarrierActor(), c=BarrierActor()))).completed
