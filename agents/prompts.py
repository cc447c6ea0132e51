"""Renders the actors' prompt templates.

A template has a `system` macro, and one macro for each `purpose` of its actor's model calls.
"""

import re
from functools import cache
from typing import Any

lazy import jinja2
lazy from markupsafe import Markup

from fabula.agents.models.model import Prompt
from fabula.policies.story.boundaries import truncate_refusals
from fabula.policies.story.similarity import is_copied
from fabula.scenarios.persona import format_description

_TAG_START = re.compile(r"<(?=/?[a-z_]+>)")


def _escape_tags(value: Any) -> Any:
    """Escape tags in `value`. Tags delimit prompt sections, so user or model text must not open or close one."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return Markup(_TAG_START.sub("‹", value))
    return value


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fabula.agents", ""),
        undefined=jinja2.StrictUndefined,
        autoescape=True,  # makes a macro's output Markup; `_escape_tags` replaces HTML escaping
        finalize=_escape_tags,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        describe=format_description,
        fitted=truncate_refusals,
        numbers=lambda values: ", ".join(map("{:g}".format, values)),
    )
    environment.tests["copied_from"] = is_copied
    return environment


def render_prompt(template: str, purpose: str, **values: Any) -> Prompt:
    module = _get_environment().get_template(f"{template}.j2").make_module(values)
    system, user = (re.sub(r"\n\n\n+", "\n\n", getattr(module, name)()).strip() for name in ("system", purpose))
    return Prompt(system, user)
