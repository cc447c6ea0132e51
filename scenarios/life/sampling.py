"""Samples a catalogue, a world and a user from a seeded generator."""

from random import Random
from typing import Any

from msgspec.structs import replace

from fabula.scenarios.life.domain import Domain, LocalizedText, localize
from fabula.scenarios.life.issue import Issue, ProfileEntry, UserState, VisibleContext
from fabula.scenarios.life.keywords import Language
from fabula.scenarios.life.worlds import build_default_world

MEMORY_TTL_DAYS = 180  # an older statement is usually out of date
_CHINESE_PROBABILITY = 0.2
_TRUE_HINT_PROBABILITY, _FALSE_HINT_PROBABILITY = 0.85, 0.1
_SMALL_TALK: tuple[LocalizedText, ...] = (
    ("Sorry for the late reply.", "抱歉回复晚了。"),
    ("Thanks for the help with my letter.", "谢谢你上次帮我写信。"),
    ("My phone is about to run out of charge.", "我的手机快没电了。"),
    ("The neighbours have a new cat.", "邻居养了一只猫。"),
    ("I finished that novel at last.", "那本小说我终于看完了。"),
    ("Remind me to water the plants.", "记得提醒我浇花。"),
)


def sample_issue(domain: Domain, name: str, rng: Random) -> Issue:
    """Return an issue without counterfactuals. It may have no feasible plan."""
    language: Language = "zh" if len(domain.goal) > 1 and rng.random() < _CHINESE_PROBABILITY else "en"
    domain, user = sample_catalogue(domain, rng), sample_user(domain, rng)
    stated = rng.choice(user.stable_preferences)  # not always the most important preference
    separator = "" if language == "zh" else " "
    goal = separator.join(localize(text, language) for text in (domain.goal, domain.traits[stated].says))
    context = _sample_context(domain, user, stated, language, rng)
    return Issue(name, domain.name, goal, context, user, sample_world(domain, rng), definition=domain, synthetic=True)


def sample_catalogue(domain: Domain, rng: Random, price_factor: float = 1) -> Domain:
    """Perturb each value by up to a third, so that no option is the best in all issues. Fractions stay at most 1."""
    maxima = [max(column) for column in zip(*(option.values for option in domain.options.values()), strict=True)]

    def perturb_value(attribute: str, value: float, maximum: float) -> float:
        value *= rng.uniform(0.67, 1.33)
        if attribute == "cost":
            return float(f"{value * price_factor:.3g}")
        return round(min(value, 1) if maximum <= 1 else value, 2)

    options = {
        name: replace(option, values=tuple(map(perturb_value, domain.attributes, option.values, maxima, strict=True)))
        for name, option in domain.options.items()
    }
    return replace(domain, options=options)


def sample_user(domain: Domain, rng: Random) -> UserState:
    preferences = rng.sample(list(domain.preferences), min(rng.choice((2, 3, 3)), len(domain.preferences)))
    constraints = rng.sample(list(domain.constraints), min(rng.choice((0, 1, 1, 2)), len(domain.constraints)))
    needs = rng.sample(list(domain.needs), min(rng.choice((0, 1)), len(domain.needs)))
    tolerance = rng.choice(("low", "medium", "medium", "high"))
    return UserState(tuple(preferences), tuple(constraints), tuple(needs), tolerance)  # type: ignore[arg-type]


def sample_world(domain: Domain, rng: Random) -> dict[str, Any]:
    world = build_default_world(domain)
    for name, variable in domain.variables.items():
        if variable.values:
            world[name] = rng.choice(variable.values) if rng.random() < 0.2 else world[name]
        else:
            amount = world[name] * rng.uniform(0.8, 1.25)
            world[name] = float(round(amount) if 2 <= amount < 100 else f"{amount:.2g}")
    return world


def _sample_context(domain: Domain, user: UserState, stated: str, language: Language, rng: Random) -> VisibleContext:
    statements = {name: localize(trait.says, language) for name, trait in domain.traits.items()}
    history = [localize(text, language) for text in rng.sample(_SMALL_TALK, 3)]
    profile = []
    for trait in (name for name in user.stable_preferences if name != stated):
        if (draw := rng.random()) < 0.35:
            history.append(statements[trait])
        elif draw < 0.7:
            profile.append(ProfileEntry(statements[trait], rng.randint(5, MEMORY_TTL_DAYS)))
    stale = [statements[name] for name in (*domain.preferences, *domain.constraints) if name not in user.traits]
    if stale and rng.random() < 0.7:
        profile.append(ProfileEntry(rng.choice(stale), rng.randint(MEMORY_TTL_DAYS - 20, 4 * MEMORY_TTL_DAYS)))
    disclosed = [name for name in user.temporary_constraints if rng.random() < 0.2]
    hidden_topics = {domain.get_topic(name) for name in user.traits if name not in disclosed}
    for name, topic in domain.topics.items():
        if topic.hint and rng.random() < (_TRUE_HINT_PROBABILITY if name in hidden_topics else _FALSE_HINT_PROBABILITY):
            history.append(localize(topic.hint, language))
    rng.shuffle(history)
    return VisibleContext(tuple(history), tuple(statements[name] for name in disclosed), tuple(profile))
