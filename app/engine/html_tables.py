"""HTML tables of escaped text. They need no style sheet, so that a notebook can show them."""

import difflib
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from markupsafe import Markup, escape

from fabula.bus.display import pluralize, truncate_text

MAX_ROWS, MAX_CELL_LENGTH = 30, 2_000
_CONTEXT_LENGTH, _MIN_SIMILARITY = 200, 0.5
_TEXT_STYLE = (
    "min-width: 3em; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext; text-align: start"
)
_LINE_STYLES = {"-": "background: #de524633", "+": "background: #1f946133"}


def render_table(headings: Sequence[str], rows: Sequence[Sequence[str]], css_class: str = "") -> Markup:
    """Return a table of the first `MAX_ROWS` of `rows`. A cell is escaped unless it is `Markup`."""

    def render_row(tag: str, cells: Iterable[str]) -> Markup:
        texts = (cell if isinstance(cell, Markup) else truncate_text(cell, MAX_CELL_LENGTH) for cell in cells)
        template = Markup(f'<{tag} style="{_TEXT_STYLE}">{{}}</{tag}>')
        return Markup("<tr>{}</tr>").format(Markup().join(map(template.format, texts)))

    body = Markup().join(render_row("td", row) for row in islice(rows, MAX_ROWS))
    template = Markup('<section tabindex="0"><table class="{}"><thead>{}</thead><tbody>{}</tbody></table></section>')
    table = template.format(css_class, render_row("th", headings), body)
    return table + render_paragraph(f"… and {pluralize(len(rows) - MAX_ROWS, 'more row')}") * (len(rows) > MAX_ROWS)


def render_paragraph(text: str) -> Markup:
    return Markup('<p style="overflow-wrap: anywhere">{}</p>').format(truncate_text(text, MAX_CELL_LENGTH))


def render_side_by_side(headings: Sequence[str], rows: Sequence[tuple[str, str, str]]) -> Markup:
    """Return a table whose rows are a label and two texts, in which the words that differ are marked."""
    marked_rows = [(label, *_mark_differences(a, b)) for label, a, b in rows[:MAX_ROWS]]
    return render_table(headings, [*marked_rows, *rows[MAX_ROWS:]], "diff")


def render_unified_diff(diff: str) -> Markup:
    template = Markup('<div style="{}">{}</div>')
    lines = (template.format(_LINE_STYLES.get(line[:1], ""), line) for line in diff.splitlines())
    return Markup('<pre style="white-space: pre-wrap; overflow-wrap: anywhere">{}</pre>').format(Markup().join(lines))


def count_common_prefix(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _mark_differences(a: str, b: str) -> list[Markup]:
    """Long texts are shown from shortly before their first difference. Unrelated texts get no marks."""
    start = max(count_common_prefix(a, b) - _CONTEXT_LENGTH, 0) if max(len(a), len(b)) > MAX_CELL_LENGTH else 0
    texts = [truncate_text("…" * bool(start) + text[start:], MAX_CELL_LENGTH) for text in (a, b)]
    words = [re.findall(r"\w+(?:\.\d+)?\s*|\W", text) for text in texts]
    matcher = difflib.SequenceMatcher(None, words[0], words[1])
    if matcher.ratio() < _MIN_SIMILARITY:
        return [*map(escape, texts)]
    marked = [Markup(), Markup()]
    for operation, *bounds in matcher.get_opcodes():
        for side in (0, 1):
            text = "".join(words[side][bounds[2 * side] : bounds[2 * side + 1]])
            marked[side] += Markup("<mark>{}</mark>").format(text) if text and operation != "equal" else text
    return marked
