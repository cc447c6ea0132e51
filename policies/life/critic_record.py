"""The Critic's input for a life episode: the agent's own events and the user's feedback, but no hidden state."""

from collections.abc import Sequence
from typing import NamedTuple

from fabula.policies.life import agent, factors
from fabula.policies.life.appraisal import appraise
from fabula.policies.life.beliefs import Belief, extract_stances
from fabula.policies.life.feedback_parser import EVENT_STATEMENTS, extract_events, extract_traits
from fabula.policies.life.habits import Advice
from fabula.policies.life.outcomes import Signals, compute_utility
from fabula.policies.life.view import Action, View
from fabula.scenarios.life.trajectory import Trajectory

_SKIPPED_TOPIC_THRESHOLD = 0.5  # of the probability that the user has an undisclosed trait
_MAX_TRAINING_UNCERTAINTY = 0.35  # the maximum in the Critic's training data


class CriticRecord(NamedTuple):
    """`view`, `belief` and `action` are as of the commitment."""

    view: View
    belief: Belief
    action: Action
    signals: Signals
    feedback_texts: tuple[str, ...]

    @property
    def mentioned_traits(self) -> list[str]:
        return extract_traits(self.feedback_texts, self.view.domain)

    @property
    def topics_in_feedback(self) -> list[str]:
        unknown = (name for name in self.mentioned_traits if name not in self.belief.user.traits)
        topics = dict.fromkeys(map(self.view.domain.get_topic, unknown))
        return [topic for topic in topics if topic in self.belief.untold]

    @property
    def skipped_topics(self) -> list[str]:
        likely = (topic for topic, probability in self.belief.untold.items() if probability >= _SKIPPED_TOPIC_THRESHOLD)
        return list(dict.fromkeys([*self.topics_in_feedback, *likely]))

    @property
    def stated_preferences(self) -> list[str]:
        stances, _ = extract_stances(self.view)
        return [name for name, is_affirmed in stances.items() if is_affirmed and name in self.view.domain.preferences]

    @property
    def misread_preferences(self) -> tuple[list[str], list[str]]:
        """The preferences that were stated but not believed, and those that were believed but never stated."""
        stated, believed = self.stated_preferences, self.belief.user.stable_preferences
        unfounded = [name for name in believed if name not in stated and name not in self.belief.recalled]
        return [name for name in stated if name not in believed], unfounded

    @property
    def stale_variables(self) -> list[str]:
        return [name for name, value in self.belief.world.items() if value != self.view.world[name]]

    @property
    def oldest_memory(self) -> tuple[str, int] | None:
        return max(self.belief.recalled.items(), key=lambda item: item[1], default=None)

    @property
    def uncertainty(self) -> float:
        return agent.estimate_mishap_probability(self.view.domain, self.belief, self.action.plan)

    def build_interventions(self) -> dict[str, Advice]:
        """Return advice by factor, derived from this record alone. Advice that would change nothing is omitted."""
        (missed, unfounded), oldest = self.misread_preferences, self.oldest_memory
        stated = self.stated_preferences if missed else []
        advice = {
            factors.CLARIFICATION: Advice(ask=tuple(self.skipped_topics or self.belief.untold)),
            factors.PREFERENCE: Advice(believe=tuple(stated), doubt=tuple(unfounded)),
            factors.WORLD_STATE: Advice(refresh=bool(self.stale_variables)),
            factors.PLANNING: Advice(replan=True),
            factors.OVERCOMMITMENT: Advice(hedge=self.action.firm),
            factors.STALE_MEMORY: Advice(forget=oldest[:1] if oldest else ()),
        }
        return {factor: value for factor, value in advice.items() if value != Advice()}

    def extract_features(self) -> dict[str, float]:
        """Return the features that need no replay."""
        domain, belief, mentioned = self.view.domain, self.belief, self.mentioned_traits
        row, (missed, unfounded) = domain.plans.find_row(self.action.plan), self.misread_preferences
        believed, actual = (appraise(domain, belief.user, world) for world in (belief.world, self.view.world))
        unknown = [name for name in mentioned if name not in belief.user.traits]
        features = {
            "utility": compute_utility(self.signals) or 0,
            "questions": len(self.view.asked_topics),
            "most_untold": max(belief.untold.values(), default=0),
            "topics_passed_over": len(self.skipped_topics),
            "feedback_names_an_unasked_topic": bool(self.topics_in_feedback),
            "feedback_names_an_unknown_constraint": any(name in domain.constraints for name in unknown),
            "feedback_names_an_unknown_preference": any(name in domain.preferences for name in unknown),
            "feedback_names_a_known_preference": any(name in belief.user.stable_preferences for name in mentioned),
            "feedback_names_an_unheard_preference": any(name in missed for name in mentioned),
            "unheard_preferences": len(missed),
            "unfounded_preferences": len(unfounded),
            "stale_variables": len(self.stale_variables),
            "breaks_a_rule": bool(actual.violation_counts[row]),
            "shortfall_by_own_belief": min(believed.value[believed.best()] - believed.value[row], 0.4),
            "firm": self.action.firm,
            "firm_uncertainty": self.action.firm * self.uncertainty,
            "recalled": len(belief.recalled),
            "oldest_memory_years": max(belief.recalled.values(), default=0) / 365,
            **_extract_event_features(self.feedback_texts),
        }
        return {name: round(float(value), 6) for name, value in features.items()}


def compute_ending_signature(view: View, action: Action) -> str:
    """Replays of a rule-based agent that have the same signature differ only by noise."""
    return f"{' '.join(action.plan)} {action.firm} {' '.join(view.asked_topics)}"


def extract_trajectory_features(trajectory: Trajectory, signals: Signals, texts: Sequence[str]) -> dict[str, float]:
    """Return the available features. The agent's uncertainty after its last question replaces `Belief.untold`."""
    steps = sorted(trajectory.agent_actions, key=lambda step: step.t)
    questions = [index for index, step in enumerate(steps) if step.action == "ask"]
    uncertainties = [value for step in steps[max(questions, default=-1) + 1 :] for value in step.uncertainty.values()]
    is_firm = any(step.action == "commit" for step in steps)
    return {
        "utility": compute_utility(signals) or 0,
        "questions": len(questions),
        "most_untold": max(uncertainties, default=0),
        "topics_passed_over": sum(value >= _SKIPPED_TOPIC_THRESHOLD for value in uncertainties),
        "firm": float(is_firm),
        "firm_uncertainty": is_firm * min(max(uncertainties, default=0), _MAX_TRAINING_UNCERTAINTY),
        **_extract_event_features(texts),
    }


def _extract_event_features(texts: Sequence[str]) -> dict[str, float]:
    events = extract_events(texts)
    return {f"feedback_tells_of_{event}": float(event in events) for event in EVENT_STATEMENTS}
