"""Stories with a fault injected into one actor at one turn, on a mock provider that propagates the token `POISON`.

A role whose prompt contains the token repeats it, and the Judge, whose scores are noisy, scores such a story lower.
"""

import json
import random

from msgspec.structs import replace

from fabula import aio, do
from fabula.agents.story.memory import Memory
from fabula.agents.story.narrator import Narrator
from fabula.agents.story.planning import Planning
from support.provider import Answer
from support.stories import MOCK

POISON = "zzspoiledzz"
FIELDS = {"memory": "just_happened", "planning": "strategy", "narrator": "narration"}
KINDS = ("sampled answer", "forced answer", "buggy actor")
_ACTORS = {"memory": Memory, "planning": Planning, "narrator": Narrator}


def propagate_fault(provider, should_inject=lambda request: False):
    def respond(request):
        is_poisoned, rng = POISON in request.prompt, random.Random(len(provider.requests))
        if request.role == "judge":
            mean_score = rng.gauss(3.9 - 1.4 * is_poisoned, 0.35)
            score_fields = (name for name, schema in request.fields.items() if schema.get("type") == "integer")
            return request.answer(**{name: min(max(round(rng.gauss(mean_score, 0.7)), 1), 5) for name in score_fields})
        if request.role in FIELDS and (is_poisoned or should_inject(request)):
            answer = request.build_default_answer()
            return Answer(json.dumps(answer | {FIELDS[request.role]: f"{POISON} {answer[FIELDS[request.role]]}"}))

    provider.never_repeats, provider.respond = True, respond


def build_faulty_actor(role, turn):
    class FaultyActor(_ACTORS[role]):
        async def ask(self, context, *arguments, **values):
            answer = await super().ask(context, *arguments, **values)
            is_faulty = context.turn == turn and hasattr(answer, FIELDS[role])
            return replace(answer, **{FIELDS[role]: POISON}) if is_faulty else answer

    return FaultyActor


async def run_faulty_story(provider, kind, role, turn, turns, seed=0):
    """Return the faulty episode's id, and the actor classes that its replays need in `allow`."""
    options, faulty_actors, events = {"model": MOCK, "turns": turns, "seed": seed}, [], {}
    propagate_fault(provider)
    if kind == "buggy actor":
        faulty_actors = [build_faulty_actor(role, turn)]
        return (await aio.run(use={role: faulty_actors[0]}, **options)).episode, faulty_actors
    parent = await aio.run(on_event=lambda _, event: events.setdefault(event.id, event), **options)
    call = next(event for event in events.values() if (event.type, event.role, event.turn) == ("call", role, turn))
    if kind == "forced answer":
        return (await aio.fork(parent.episode, do.Force(event=call.id, set={FIELDS[role]: POISON}))).episode, []
    start_index = len(provider.requests)
    propagate_fault(
        provider, lambda request: request is next(sent for sent in provider.requests[start_index:] if sent.role == role)
    )
    faulty_fork = await aio.fork(parent.episode, do.Resample(event=call.id))
    propagate_fault(provider)
    return faulty_fork.episode, []
