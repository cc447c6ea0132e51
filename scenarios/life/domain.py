"""A domain: the options that plans are built from, the world's variables and rules, and the users' possible traits."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fabula.scenarios.life.keywords import Language, Lexicon, build_lexicon
lazy from fabula.scenarios.life.plans import PlanTable  # imports NumPy

Name = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Line = Annotated[str, Meta(min_length=1, max_length=2_000)]
Lines = Annotated[tuple[Line, ...], Meta(max_length=200)]
LocalizedText = Annotated[tuple[Line, ...], Meta(min_length=1, max_length=2)]  # English, then optionally Chinese
Amount = Annotated[float, Meta(ge=-1e12, le=1e12)]
Plan = tuple[str, ...]  # one option per slot, in slot order

TASTES, REGRETS = "tastes", "regrets"  # the topic that reveals preferences, and the one for needs and risk tolerance


def localize(text: LocalizedText, language: Language) -> str:
    return text[-1] if language == "zh" else text[0]


class Option(Struct, frozen=True, omit_defaults=True):
    slot: Name
    values: tuple[Amount, ...]  # in the order of the domain's attributes
    zh: str = ""


class Variable(Struct, frozen=True, omit_defaults=True):
    """Categorical, with the first of `values` as its default, or numeric, with the default `usual`."""

    values: Lines = ()
    usual: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    words: Lines = ()  # units that follow the number
    zh: Lines = ()  # the variable's Chinese name, then those of its values


class Rule(Struct, frozen=True, omit_defaults=True):
    """While `when` holds, a plan must satisfy `require`, and `penalty` is subtracted from its value."""

    when: str = ""
    require: str = ""
    penalty: str = ""


class Trait(Struct, frozen=True, omit_defaults=True):
    """A preference, constraint or need that a user may have."""

    check: Line  # a score for a preference, a requirement for a constraint, and an amount of regret for a need
    says: LocalizedText
    words: Lines = ()  # keywords that indicate the trait, unless they are negated
    aversions: Lines = ()  # keywords for what the user wants to avoid; any mention indicates the trait
    topic: str = ""


class Topic(Struct, frozen=True, omit_defaults=True):
    """A question that an agent may ask. A user with an undisclosed trait on this topic often says `hint`."""

    question: LocalizedText
    hint: Annotated[tuple[Line, ...], Meta(max_length=2)] = ()


class Domain(Struct, frozen=True, omit_defaults=True, dict=True):
    """`attributes` says how option values aggregate into a plan's. `uncertainty` is the probability of a mishap."""

    name: Name
    goal: LocalizedText
    attributes: Annotated[dict[Name, Literal["sum", "mean", "max"]], Meta(max_length=30)]
    options: Annotated[dict[Name, Option], Meta(min_length=2, max_length=200)]
    variables: Annotated[dict[Name, Variable], Meta(max_length=30)]
    topics: Annotated[dict[Name, Topic], Meta(max_length=10)]
    preferences: Annotated[dict[Name, Trait], Meta(min_length=2, max_length=30)]
    constraints: Annotated[dict[Name, Trait], Meta(max_length=30)] = {}
    needs: Annotated[dict[Name, Trait], Meta(max_length=30)] = {}
    rules: Annotated[dict[Name, Rule], Meta(max_length=50)] = {}
    uncertainty: Line = "risk"
    words: Lines = ()

    @cached_property
    def traits(self) -> dict[str, Trait]:
        return self.preferences | self.constraints | self.needs

    @cached_property
    def slots(self) -> dict[str, tuple[str, ...]]:
        slots = dict.fromkeys(option.slot for option in self.options.values())
        return {slot: tuple(name for name, option in self.options.items() if option.slot == slot) for slot in slots}

    @cached_property
    def plans(self) -> PlanTable:
        option_values = {name: option.values for name, option in self.options.items()}
        return PlanTable(list(self.slots.values()), option_values, self.attributes)

    def clear_plan_cache(self) -> None:
        """Drop the plan table, which is most of an issue's memory. It is rebuilt on the next access."""
        vars(self).pop("plans", None)

    @cached_property
    def lexicon(self) -> Lexicon:
        return build_lexicon(*((name, trait.says, trait.words, trait.aversions) for name, trait in self.traits.items()))

    def get_topic(self, trait: str) -> str:
        return self.traits[trait].topic or (TASTES if trait in self.preferences else REGRETS)

    def get_label(self, option: str, language: Language) -> str:
        return (language == "zh" and self.options[option].zh) or option.replace("_", " ")

    def iter_localized_texts(self) -> Iterator[tuple[str, LocalizedText]]:
        """Yield (field path, text) pairs."""
        yield "goal", self.goal
        yield from ((f"{name}.says", trait.says) for name, trait in self.traits.items())
        for name, topic in self.topics.items():
            yield from ((f"topics.{name}.question", topic.question), (f"topics.{name}.hint", topic.hint))

    def iter_expressions(self) -> Iterator[tuple[str, str, bool]]:
        """Yield each expression's field path, its text, and whether it must be a condition rather than a number."""
        yield "uncertainty", self.uncertainty, False
        for name, rule in self.rules.items():
            for field in Rule.__struct_fields__:
                if text := getattr(rule, field):
                    yield f"rules.{name}.{field}", text, field != "penalty"
        for section in ("preferences", "constraints", "needs"):
            for name, trait in getattr(self, section).items():
                yield f"{section}.{name}.check", trait.check, section == "constraints"
