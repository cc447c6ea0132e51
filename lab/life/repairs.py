"""Applies each cause's update if it passes the regression gate."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.policies.life import regression_gate, updates
from fabula.policies.life.critic_record import CriticRecord
from fabula.policies.life.factors import EXTERNAL_FACTORS
from fabula.policies.life.habits import Habits
from fabula.scenarios.life.loading import DOMAINS, load_domain


class Update(Struct, frozen=True):
    """`why_not` is empty if the update was applied."""

    cause: str
    examples: list[updates.UpdateExample]
    retest: regression_gate.RegressionResult | None
    why_not: str


class Repair(ShortRepr, Struct, frozen=True):
    """The roles in `not_by_rules` used a model or user code, which ignores habits but can train on the examples."""

    episode: str
    updates: list[Update]
    habits: Habits
    not_by_rules: list[str]

    @property
    def preference_pairs_jsonl(self) -> bytes:
        """The examples that the gate did not reject, as TRL preference pairs."""
        return msgspec.json.Encoder().encode_lines(
            {"prompt": example.prompt, "chosen": example.chosen, "rejected": example.rejected, "kind": example.kind}
            for update in self.updates
            if not update.retest or update.retest.passes_gate
            for example in update.examples
        )


def build_repair(
    episode: str, record: CriticRecord, causes: Sequence[str], faulty: Habits, habits: Habits, not_by_rules: list[str]
) -> Repair:
    """Derive examples from the `faulty` habits that the episode ran with, and apply them to `habits`."""
    domain, results = record.view.domain, []
    if domain.name in DOMAINS and domain.traits == load_domain(domain.name).traits:
        domain = load_domain(domain.name)
    scenarios = regression_gate.sample_scenarios(domain, regression_gate.GATE_SCENARIO_COUNT, "gate")
    for cause in dict.fromkeys(causes):
        examples = updates.build_examples(cause, record, faulty)
        if (candidate := updates.apply_examples(habits, examples)) == habits:
            reason = "it is nobody's fault" if cause in EXTERNAL_FACTORS else "no habit is to blame"
            results.append(Update(cause, examples, None, reason))
            continue
        before, after = (regression_gate.simulate_satisfaction(scenarios, version) for version in (habits, candidate))
        retest = regression_gate.compare_satisfaction(before, after)
        results.append(Update(cause, examples, retest, "" if retest.passes_gate else "the gate refused it"))
        habits = candidate if retest.passes_gate else habits
    return Repair(episode, results, habits, not_by_rules)
