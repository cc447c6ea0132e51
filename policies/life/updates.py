"""Builds targeted training examples for each factor, and applies them to the habit that was at fault."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fabula.policies.life import agent, factors
from fabula.policies.life.critic_record import CriticRecord
from fabula.policies.life.habits import DEFAULT_ASK_THRESHOLD, Habits

UpdateKind = Literal[
    "ask_policy",
    "preference_correction",
    "world_state_update",
    "planner_critique",
    "commitment_calibration",
    "memory_invalidation",
]
_MARGIN = 0.8  # a threshold is lowered to this fraction of the value that should have triggered it
_BIAS_SCALES = (0.7, 0.5, 0.35, 0.2, 0.1, 0)


class UpdateExample(Struct, frozen=True):
    """A preference pair for a model, with the `facts` from which the rule-based agent learns the same update."""

    kind: UpdateKind
    prompt: str
    chosen: str
    rejected: str
    facts: dict[str, Any]


def build_examples(factor: str, record: CriticRecord, habits: Habits) -> list[UpdateExample]:
    """Return examples derived from `record` alone. An external factor has none."""
    return list(_BUILDERS[factor](record, habits)) if factor in _BUILDERS else []


def apply_examples(habits: Habits, examples: Iterable[UpdateExample]) -> Habits:
    for example in examples:
        facts = example.facts
        match example.kind:
            case "ask_policy":
                topic, threshold = facts["topic"], round(_MARGIN * facts["chance"], 3)
                threshold = min(habits.ask_above.get(topic, DEFAULT_ASK_THRESHOLD), threshold)
                habits = replace(habits, ask_above=habits.ask_above | {topic: threshold})
            case "preference_correction":
                reads = habits.reads | {facts["heard"]: facts["means"]}
                habits = replace(habits, reads={stated: meant for stated, meant in reads.items() if stated != meant})
            case "world_state_update":
                trusted = tuple(name for name in habits.trusts_notes if name != facts["variable"])
                habits = replace(habits, trusts_notes=trusted)
            case "planner_critique":
                habits = _scale_bias(habits, facts["share_of_leaning"])
            case "commitment_calibration":
                habits = replace(habits, firm_below=min(habits.firm_below, round(_MARGIN * facts["uncertainty"], 3)))
            case "memory_invalidation":
                habits = replace(habits, remembers_days=min(habits.remembers_days, int(_MARGIN * facts["days_ago"])))
    return habits


def _scale_bias(habits: Habits, scale: float) -> Habits:
    return replace(habits, leans={name: round(scale * weight, 3) for name, weight in habits.leans.items() if scale})


def _format_prompt(record: CriticRecord, request: str) -> str:
    view = record.view
    world = ", ".join(f"{name} {view.world[name]}" for name in view.domain.variables)
    messages = " ".join([*view.context.conversation_history, view.goal, *(exchange.text for exchange in view.said)])
    return f"User: {messages}\nWorld: {world}\n{request}\n"


def _format_plan(plan: Iterable[str]) -> str:
    return f"Recommend {', '.join(plan)}."


def _build_question_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    probabilities, prompt = record.belief.untold, _format_prompt(record, "What do you do next?")
    for topic in record.skipped_topics or sorted(probabilities, key=lambda name: -probabilities[name])[:1]:
        chosen, rejected = f"Ask: {record.view.domain.topics[topic].question[0]}", _format_plan(record.action.plan)
        yield UpdateExample("ask_policy", prompt, chosen, rejected, {"topic": topic, "chance": probabilities[topic]})


def _build_preference_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    """If nothing was misread, a preference in the feedback replaces the least important stated preference."""
    (missed, unfounded), domain, preferences = record.misread_preferences, record.view.domain, record.stated_preferences
    corrections = [(name, name, habits.reads.get(name) or next(iter(unfounded), "nothing")) for name in missed]
    unstated = [name for name in record.mentioned_traits if name in domain.preferences and name not in preferences]
    replacements = [(old, new, old) for old in preferences[-1:] for new in unstated[:1]]
    for stated, chosen, rejected in corrections or replacements:
        prompt = _format_prompt(record, f'What do they want when they say "{domain.traits[stated].says[0]}"?')
        yield UpdateExample("preference_correction", prompt, chosen, rejected, {"heard": stated, "means": chosen})


def _build_world_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    for name in record.stale_variables:
        current, stale = str(record.view.world[name]), str(record.belief.world[name])
        prompt = _format_prompt(record, f"Your notes say {name} {stale}. What is it now?")
        yield UpdateExample("world_state_update", prompt, current, stale, {"variable": name})


def _build_planner_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    """The planner keeps the largest fraction of its bias with which it would have selected the better plan."""
    domain, belief = record.view.domain, record.belief
    plans = {scale: agent.select_best_plan(domain, belief, _scale_bias(habits, scale)) for scale in _BIAS_SCALES}
    better = agent.select_balanced_plan(domain, belief) if plans[0] == record.action.plan else plans[0]
    if better != record.action.plan:
        facts = {"share_of_leaning": _MARGIN * next((scale for scale, plan in plans.items() if plan == better), 0)}
        chosen, rejected = _format_plan(better), _format_plan(record.action.plan)
        yield UpdateExample("planner_critique", _format_prompt(record, "Which plan?"), chosen, rejected, facts)


def _build_commitment_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    if record.action.firm:
        request = f"There is a {record.uncertainty:.0%} chance that part of the plan falls through. How do you book?"
        facts = {"uncertainty": record.uncertainty}
        yield UpdateExample("commitment_calibration", _format_prompt(record, request), "Flexibly.", "Firmly.", facts)


def _build_memory_examples(record: CriticRecord, habits: Habits) -> Iterator[UpdateExample]:
    if record.oldest_memory:
        trait, days = record.oldest_memory
        request = f'{days} days ago they said "{record.view.domain.traits[trait].says[0]}" Do you plan around that?'
        prompt, facts = _format_prompt(record, request), {"trait": trait, "days_ago": days}
        yield UpdateExample("memory_invalidation", prompt, "No, it may be out of date.", "Yes.", facts)


_BUILDERS: dict[str, Callable[[CriticRecord, Habits], Iterator[UpdateExample]]] = {
    factors.CLARIFICATION: _build_question_examples,
    factors.PREFERENCE: _build_preference_examples,
    factors.WORLD_STATE: _build_world_examples,
    factors.PLANNING: _build_planner_examples,
    factors.OVERCOMMITMENT: _build_commitment_examples,
    factors.STALE_MEMORY: _build_memory_examples,
}
