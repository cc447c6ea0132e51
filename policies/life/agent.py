"""The rule-based life agent's decisions. `decide` chains them, and the Planning and Pacing actors call them in turn."""

from msgspec.structs import replace

from fabula.policies.life.appraisal import appraise
from fabula.policies.life.beliefs import Belief, believe
from fabula.policies.life.habits import DEFAULT_ASK_THRESHOLD, Advice, Habits
from fabula.policies.life.view import Action, View, ask
from fabula.scenarios.life.domain import Domain, Plan
from fabula.scenarios.life.plans import Column

_SWITCHING_COST = 0.03  # a proposed plan is kept until another is this much better


def select_question(belief: Belief, habits: Habits, advice: Advice = Advice()) -> str | None:
    """Return the topic most likely to reveal a trait, of those that exceed their threshold or are advised."""
    topics = [
        topic
        for topic, probability in belief.untold.items()
        if probability > habits.ask_above.get(topic, DEFAULT_ASK_THRESHOLD) or topic in advice.ask
    ]
    return max(topics, key=belief.untold.__getitem__, default=None)


def compute_bias(domain: Domain, habits: Habits) -> Column | float:
    attributes = (name for name in habits.leans if name in domain.attributes)
    return sum(habits.leans[name] * domain.plans.evaluate(name, {}, form="scaled") for name in attributes)


def select_best_plan(domain: Domain, belief: Belief, habits: Habits, previous_plan: Plan = ()) -> Plan:
    appraisal = appraise(domain, belief.user, belief.world)
    scores = appraisal.value + compute_bias(domain, habits)
    if previous_plan:
        scores[domain.plans.find_row(previous_plan)] += _SWITCHING_COST
    return domain.plans[appraisal.best(scores)]


def select_balanced_plan(domain: Domain, belief: Belief) -> Plan:
    """Return the best plan with nearly equal weights on the believed preferences, and without the habits' bias."""
    return domain.plans[appraise(domain, belief.user, belief.world, fall_off=0.9).best()]


def select_plan(view: View, belief: Belief, habits: Habits, advice: Advice) -> Plan:
    if advice.replan:
        return select_balanced_plan(view.domain, belief)
    return select_best_plan(view.domain, belief, habits, view.before)


def estimate_mishap_probability(domain: Domain, belief: Belief, plan: Plan) -> float:
    return float(domain.plans.evaluate(domain.uncertainty, belief.world)[domain.plans.find_row(plan)])


def is_firm(domain: Domain, belief: Belief, plan: Plan, habits: Habits) -> bool:
    return bool(plan) and estimate_mishap_probability(domain, belief, plan) <= habits.firm_below


def select_action(view: View, advice: Advice, topic: str | None, plan: Plan, *, firm: bool) -> Action:
    """Return a question on `topic` or on an open topic in `advice`, or else a recommendation of `plan`."""
    if topic := topic or next((name for name in advice.ask if name in view.open_topics), None):
        return ask(topic)
    return Action("recommend", plan=plan, firm=firm and not advice.hedge)


def classify_action(action: Action, view: View, *, is_accepted: bool) -> Action:
    """Mark a plan that follows another as a revision, or as a commitment if it is the one that the user accepted."""
    if action.kind == "ask":
        return action
    plan = view.domain.plans[view.domain.plans.find_row(action.plan)]
    is_commitment = is_accepted and plan == view.before
    return replace(action, plan=plan, kind="commit" if is_commitment else "revise" if view.before else "recommend")


def decide(view: View, habits: Habits = Habits(), advice: Advice = Advice()) -> Action:
    belief = believe(view, habits, advice)
    topic = select_question(belief, habits, advice)
    plan = () if topic else select_plan(view, belief, habits, advice)
    return select_action(view, advice, topic, plan, firm=is_firm(view.domain, belief, plan, habits))
