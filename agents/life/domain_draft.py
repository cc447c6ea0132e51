"""A simplified domain schema that a model can fill in reliably, and its conversion to a full Domain."""

import keyword
import re
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Annotated

from msgspec import Meta, Struct

from fabula.agents.models.schema import hint_item_count, hint_length
from fabula.scenarios.life.domain import REGRETS, TASTES, Domain, Option, Rule, Topic, Trait, Variable
from fabula.scenarios.life.keywords import detect_language

Score = Annotated[int, Meta(ge=0, le=10)]
Label = Annotated[str, hint_length(30)]
Sentence = Annotated[str, hint_length(90)]
_QUALITY_COUNT, _MAX_SLOTS, _MAX_OPTIONS = 4, 4, 5
_RESERVED_NAMES = ("cost", "effort", "risk", "popularity", "budget", "world", "before", "little_energy", "value")


class Quality(Struct):
    name: Label
    wish: Sentence


class Offer(Struct):
    english_name: Label
    name: Label
    cost: Annotated[float, Meta(ge=0, le=1e9)]
    qualities: Annotated[tuple[Score, ...], hint_item_count(_QUALITY_COUNT, _QUALITY_COUNT)]
    effort: Score
    risk: Score
    popularity: Score


class Slot(Struct):
    english_name: Label
    options: Annotated[tuple[Offer, ...], hint_item_count(3, _MAX_OPTIONS)]


class Sketch(Struct):
    english_name: Label
    qualities: Annotated[tuple[Quality, ...], hint_item_count(_QUALITY_COUNT, _QUALITY_COUNT)]
    slots: Annotated[tuple[Slot, ...], hint_item_count(3, _MAX_SLOTS)]


def build_domain(sketch: Sketch, goal: str) -> Domain:
    slots, qualities = sketch.slots[:_MAX_SLOTS], sketch.qualities[:_QUALITY_COUNT]
    quality_names = _make_identifiers((quality.name for quality in qualities), "quality", _RESERVED_NAMES)
    named_slots = zip(_make_identifiers((slot.english_name for slot in slots), "slot"), slots, strict=True)
    offers = [(slot_name, offer) for slot_name, slot in named_slots for offer in slot.options[:_MAX_OPTIONS]]
    option_names = _make_identifiers((offer.english_name for _, offer in offers), "option")
    options = {name: _build_option(slot, offer) for name, (slot, offer) in zip(option_names, offers, strict=True)}
    cost, effort = (fmean(option.values[index] for option in options.values()) for index in (0, 1))
    return Domain(
        name=_make_identifiers([sketch.english_name], "domain")[0],
        goal=(goal,),
        attributes={"cost": "sum"} | dict.fromkeys(("effort", "risk", "popularity", *quality_names), "mean"),  # type: ignore[arg-type]
        options=options,
        variables={
            "budget": Variable(usual=max(round(1.15 * cost * len(slots)), 1), zh=("预算",)),
            "time": Variable(("enough", "short"), zh=("时间", "充足", "紧张")),
            "risk": Variable(("usual", "high"), zh=("风险", "平常", "很高")),
        },
        topics={
            TASTES: Topic(("What matters most to you here?", "你最看重什么？")),
            "energy": Topic(
                ("How much effort can you give it?", "你能投入多少精力？"),
                ("It has been a hard month.", "这个月很辛苦。"),
            ),
            REGRETS: Topic(("What would you regret afterwards?", "有什么是你事后会后悔的？")),
        },
        preferences={
            name: Trait(name, (quality.wish[:300],), (quality.name[:50],))
            for name, quality in zip(quality_names, qualities, strict=True)
        },
        constraints={
            "little_energy": Trait(
                f"effort <= {effort:.2f}", ("I have little energy to spare.", "我没什么精力。"), topic="energy"
            )
        },
        needs={"value": Trait("cost / world.budget - 0.6", ("I regret it when I overspend.", "花多了我会后悔。"))},
        rules={
            "in_a_hurry": Rule("world.time == 'short'", penalty="1.2 * effort"),
            "unsettled": Rule("world.risk == 'high'", penalty="1.5 * risk"),
        },
        uncertainty="risk * (1 + (world.risk == 'high'))",
    )


def _build_option(slot: str, offer: Offer) -> Option:
    scores = (offer.effort, offer.risk / 2, offer.popularity, *offer.qualities[:_QUALITY_COUNT])
    chinese_label = offer.name if detect_language(offer.name) == "zh" else ""
    return Option(slot, (offer.cost, *(score / 10 for score in scores)), chinese_label)


def _make_identifiers(labels: Iterable[str], default: str, reserved: Collection[str] = ()) -> list[str]:
    """Return a unique name for each of `labels` that is valid in a check expression."""
    names: list[str] = []
    for number, label in enumerate(labels, 1):
        name = "_".join(re.findall(r"[a-z]+", label.lower()))[:30]
        is_usable = name and not keyword.iskeyword(name) and name not in (*reserved, *names)
        names.append(name if is_usable else f"{name or default}_{number}")
    return names
