"""Self-contained HTML pages, from the templates in this package."""

from functools import cache
from typing import Any

lazy import jinja2


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("fabula.lab", "")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def render_page(template: str, **values: Any) -> str:
    return _get_environment().get_template(f"{template}.html.j2").render(values)
