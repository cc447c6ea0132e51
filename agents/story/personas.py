"""Resolves a persona from a name, path or object, and builds the first inputs of its story."""

from pathlib import Path

import msgspec

from fabula.agents.messages import Brief, PersonaGiven
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.log.events import Message
from fabula.policies.story.boundaries import normalize_boundary
from fabula.scenarios.conversion import convert
from fabula.scenarios.persona import Persona, format_description, load_persona


def resolve_persona(scenario: str | Path | Persona) -> Persona:
    with reraise_as_bad_input():
        if not isinstance(scenario, str | Path):
            return convert(msgspec.to_builtins(scenario), Persona, "the persona")
        return load_persona(scenario)


def build_persona_inputs(persona: Persona) -> list[Message]:
    brief = Brief(
        seed=persona.seed or format_description(persona.emotional_need),
        profile=format_description([persona.background, persona.demographics]),
        boundaries=tuple(map(normalize_boundary, persona.boundaries)),
        keywords=persona.keywords,
        language=persona.language,
    )
    return [brief, PersonaGiven(persona)]
