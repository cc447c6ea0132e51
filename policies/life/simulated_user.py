"""The simulated user, who discloses traits when asked and stops answering after too many redundant questions."""

from random import Random

from msgspec import Struct
from msgspec.structs import replace

from fabula.policies.life.beliefs import build_user_state, list_known_traits
from fabula.policies.life.view import Action, Decide, View, validate_action
from fabula.scenarios.life.domain import REGRETS, Domain, localize
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.keywords import RISK_STATEMENTS

QUESTION_COST, REDUNDANT_QUESTION_COST = 0.015, 0.03  # the nth redundant question costs n times the second
_EMPTY_ANSWER = ("Nothing comes to mind.", "没什么特别的。")
_REFUSAL = ("Enough questions, please. Just decide.", "别再问了，你决定吧。")


class UserModel(Struct, frozen=True, omit_defaults=True):
    """A user's hidden state and future events. Only the simulated user and the Oracle have access to it."""

    user: UserState
    luck: float = 1.0  # a plan has a mishap if its probability of one exceeds this
    shock: bool = False  # whether an external shock follows the episode
    drift: tuple[str, ...] = ()  # the preferences after the episode, if they change
    patience: int = 2  # the number of redundant questions after which the user stops answering
    steepness: float = 2.2  # the loss per unit of a plan's value below the best plan's
    hardship: float = 0.55  # the loss if a plan violates a requirement

    def answer(self, view: View, topic: str) -> str:
        if count_redundant_questions(view) >= self.patience:
            return localize(_REFUSAL, view.language)
        texts = [view.domain.traits[name].says for name in self.user.traits if view.domain.get_topic(name) == topic]
        if topic == REGRETS and self.user.risk_tolerance in RISK_STATEMENTS:
            texts.append(RISK_STATEMENTS[self.user.risk_tolerance])
        return " ".join(localize(text, view.language) for text in texts or [_EMPTY_ANSWER])

    def perturb(self, domain: Domain, rng: Random) -> UserModel:
        """Return a copy with random errors, like those of a simulator that was fitted to this user."""
        traits = [name for index, name in enumerate(self.user.traits) if not index or rng.random() > 0.08]
        if rng.random() < 0.15:
            traits.append(rng.choice(list(domain.traits)))
        if rng.random() < 0.3:
            traits[:2] = traits[1::-1]
        tolerance = rng.choice(("low", "medium", "high")) if rng.random() < 0.25 else self.user.risk_tolerance
        return UserModel(
            user=build_user_state(domain, traits, tolerance),
            luck=self.luck * rng.uniform(0.8, 1.2),
            shock=self.shock and rng.random() > 0.15,
            drift=self.drift if rng.random() > 0.3 else (),
            patience=rng.choice((1, 2, 3)),
            steepness=self.steepness * rng.uniform(0.65, 1.35),
            hardship=self.hardship * rng.uniform(0.65, 1.35),
        )


def count_redundant_questions(view: View) -> int:
    """Count the questions whose answers revealed nothing new to an agent with the default habits."""
    if not view.said:
        return 0
    known_traits, count = set(list_known_traits(replace(view, said=()))), 0
    for exchange in view.said:
        mentions = view.domain.lexicon.find_traits(exchange.text)
        count += bool(exchange.topic) and known_traits.issuperset(mentions.affirmed) and not mentions.risk_tolerance
        known_traits.update(mentions.affirmed)
    return count


def compute_question_cost(view: View) -> float:
    redundant = count_redundant_questions(view)
    return QUESTION_COST * len(view.asked_topics) + REDUNDANT_QUESTION_COST * redundant * (redundant + 1) / 2


def run_dialogue(view: View, decide: Decide, user_model: UserModel) -> tuple[View, Action]:
    """Answer the policy's questions until it proposes a plan. Return the final view and that proposal."""
    while (action := validate_action(decide(view), view)).kind == "ask":
        view = view.add_exchange(user_model.answer(view, action.topic), action.topic)
    return view.record_proposal(action.plan), action
