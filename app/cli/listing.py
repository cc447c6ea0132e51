"""`ls`."""

import re
from typing import Annotated

from typer import Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.process import run_async
from fabula.cli.terminal import format_line, print_json, print_note, print_table
lazy from fabula.api.storage import describe_other_archives, ls
lazy from fabula.bus.log.events import format_tags
lazy from fabula.engine.conditions import ABSENT, PRESENT, TAG_PREFIX, Condition
lazy from fabula.engine.episode_filter import Filter
lazy from fabula.engine.results import Result

_DEFAULT_LIMIT = 50
_MAX_HINT_LENGTH = 2_000
_OPTIONAL_COLUMNS = ("SCORE", "TAGS")
_LIMIT_HELP = f"The maximum number of episodes. Default: {_DEFAULT_LIMIT}, or all with --json or --ids."
_WHERE_HELP = "Conditions as text, such as 'tag.version=3 status=failed score<0.5'. Repeatable."
_TAG_HELP = "Require a tag: KEY, KEY=VALUE, KEY!=VALUE, or a comparison such as 'KEY>=3'. Repeatable."
_STATUS_HELP = "completed, failed, running, paused, waiting, queued, suspended, interrupted or set_aside."
_MODEL_HELP = "A model that the episode called, with or without its provider. A final * matches any ending."
_SCORE_HELP = "A number, or a comparison such as '>=3', for story_q, a life plan's score, or the tag score or reward."
_SINCE_HELP = "Started in or after this period: a date such as 2027-01-31, today, or a duration such as 7d."
_TAG_CONDITION = re.compile(r"(.*?)(?:(==|[!<>]?=|[<>])(.*))?", re.DOTALL)


def list_episodes(
    where: Annotated[list[str] | None, Option(metavar="FILTER", help=_WHERE_HELP)] = None,
    tags: Annotated[list[str] | None, Option("--tag", metavar="KEY=VALUE", help=_TAG_HELP)] = None,
    no_tag: Annotated[list[str] | None, Option(metavar="KEY", help="Require that a tag is absent. Repeatable.")] = None,
    status: Annotated[list[str] | None, Option(metavar="NAME", help=_STATUS_HELP)] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", metavar="NAME", help=_MODEL_HELP)] = None,
    kind: Annotated[list[str] | None, Option(metavar="NAME", help="story, life, team, program or custom.")] = None,
    score: Annotated[list[str] | None, Option(metavar="COMPARISON", help=_SCORE_HELP)] = None,
    since: Annotated[str | None, Option(metavar="DATE", help=_SINCE_HELP)] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Started in or before this period.")] = None,
    experiment: Annotated[list[str] | None, Option(metavar="ID", help="List its runs, including samples.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help=_LIMIT_HELP)] = None,
    ids: Annotated[bool, Option("--ids", help="Print only the ids, one on each line.")] = False,
    json: options.Json = False,
) -> None:
    """List episodes, newest first.

    An episode must match every condition. --status, --model, --kind and --experiment take alternatives, repeated or
    separated by commas.
    """
    conditions = [
        *map(Filter.parse, where or ()),
        *map(_parse_tag_condition, tags or ()),
        *(Condition(TAG_PREFIX + key, ABSENT) for key in no_tag or ()),
        *(Filter(score=comparison) for comparison in score or ()),
        Filter(status=status, model=model, kind=kind, since=since, until=until, experiment=experiment),
    ]
    episode_filter, is_capped = Filter(" ".join(map(str, conditions))), not (limit or json or ids)
    results = run_async(ls(_DEFAULT_LIMIT + 1 if is_capped else limit, where=episode_filter))
    if json:
        print_json([result.episode for result in results] if ids else results)
    elif ids:
        print("".join(f"{result.episode}\n" for result in results), end="")
    elif results:
        print_results(results[:_DEFAULT_LIMIT] if is_capped else results)
        if is_capped and len(results) > _DEFAULT_LIMIT:
            print_note(f"These are the newest {_DEFAULT_LIMIT}. --limit shows more.")
    else:
        _explain_empty_list(episode_filter)


def _parse_tag_condition(text: str) -> Condition:
    """Unlike in --where, the value is literal, so it needs no quotes."""
    match = _TAG_CONDITION.fullmatch(text)
    assert match
    key, operator, value = (part.strip() for part in match.groups(default=""))
    if not key or (operator and not value):
        raise BadInput(f"--tag {text[:80]!r} is not KEY, KEY=VALUE or a comparison; write it like --tag version=3")
    return Condition(TAG_PREFIX + key, operator.replace("==", "=") or PRESENT, (value,) if operator else ())


def _explain_empty_list(episode_filter: Filter) -> None:
    subject = f"No episode matches {episode_filter}" if episode_filter.conditions else ""
    if hint := run_async(describe_other_archives()):
        subject = subject or "There are no episodes"
        print_note(f"{subject} here; {hint}, which FABULA_ARCHIVE can name.", _MAX_HINT_LENGTH)
    elif subject:
        print_note(f"{subject}.")
    else:
        print_results([])


def print_results(results: list[Result]) -> None:
    if not results:
        print_note("There are no episodes yet. `fabula record` or `fabula run` makes one.")
        return
    rows = list(map(_format_row, results))
    headings = [heading for heading in rows[0] if heading not in _OPTIONAL_COLUMNS or any(row[heading] for row in rows)]
    print_table(headings, [[row[heading] for heading in headings] for row in rows])


def _format_row(result: Result) -> dict[str, str]:
    scores = result.scores
    note = " (stand-in)" if scores and scores.stand_in else ""
    return {
        "EPISODE": result.episode,
        "STARTED": f"{result.created.astimezone():%Y-%m-%d %H:%M}",
        "STATUS": result.status,
        "TURNS": str(result.turns),
        "CALLS": str(result.model_calls),
        "FALLBACKS": str(result.fallbacks),
        "STORYQ": f"{scores.story_q:.2f}" if scores else "-",
        "UX": f"{scores.ux:.2f}{note}" if scores else "-",
        "SCORE": "" if scores or result.score is None else f"{result.score:.4g}",
        "TITLE": format_line(result.title or "", 50),
        "TAGS": format_line(format_tags(result.tags), 60),
    }
