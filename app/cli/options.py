"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fabula.bus.errors import BadInput

USE_HELP = "Set a role's implementation: off, a built-in actor, a model, module:object, or a program's command."
DOMAINS_HELP = "A domain name or file. Default: travel, shopping and health."
_MODEL_HELP = "The model: provider/name, or an alias from fabula.toml. Default: FABULA_MODEL, else offline."
_DOMAIN_HELP = "The goal's domain: travel, shopping, health, renovation, or a domain file."
_TOOL_HELP = "Declare a tool's kind: pure, stateful or external. The name * means all undeclared tools. Repeatable."
_SIDE_EFFECTS_HELP = "Really run this external tool in forks and samples. The name * means all. Repeatable."
_CONTROL_HELP = (
    "The code that the episode recorded, for the control arm, if it has been edited since: module:object, or a "
    "program's command. Repeatable."
)
_TASK_HELP = "A task: the input of a team or a function, or the text that replaces {task} in a command. Repeatable."
_TASKS_HELP = "A file of tasks: text with one per line, CSV, JSON Lines, JSON or YAML."
_WHERE_HELP = "Use the episodes that match, such as 'tag.version=3 status=failed'. Repeatable."
_FUNCTION_HELP = "Run this Python function in-process, instead of a command."
_MEASURE_HELP = (
    "The outcome measure: story_q, ux, a rubric dimension, an Oracle check, utility, passes, turns, fallbacks, "
    "module:function, or an LLM judge of your rubric: judge:RUBRIC for pass or fail, or judge5:RUBRIC for 1 to 5."
)

Episode = Annotated[str, Argument(metavar="EP", help="An episode id, a unique prefix of one, or 'last'.")]
Source = Annotated[str, Argument(metavar="EP", help="An episode id, a unique prefix, 'last', or an exported file.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Model = Annotated[str | None, Option("--model", "-m", help=_MODEL_HELP)]
Turns = Annotated[int | None, Option(help="The number of turns. Default: 14 for a story, and at most 100 for a team.")]
Seed = Annotated[int, Option(help="The random seed of the offline and local models.")]
SamplingSeed = Annotated[int, Option(help="The seed of all random sampling.")]
Use = Annotated[list[str] | None, Option(metavar="ROLE=IMPL", help=USE_HELP)]
Intake = Annotated[bool | None, Option("--intake/--no-intake", help="Ask the user questions before the story starts.")]
Habits = Annotated[Path | None, Option(metavar="FILE", help="The parameters (habits) of the rule-based life agent.")]
Domain = Annotated[str | None, Option(help=_DOMAIN_HELP)]
Detach = Annotated[bool, Option("--detach", help="Queue the episode for a fleet of workers, and exit.")]
Config = Annotated[Path | None, Option(help="The configuration file. Default: FABULA_CONFIG, else ./fabula.toml.")]
Allow = Annotated[list[str] | None, Option(metavar="MODULE[:OBJECT]", help="An actor, team, cast or module to trust.")]
Tools = Annotated[list[str] | None, Option("--tool", metavar="NAME=KIND", help=_TOOL_HELP)]
AllowSideEffects = Annotated[list[str] | None, Option(metavar="NAME", help=_SIDE_EFFECTS_HELP)]
Control = Annotated[list[str] | None, Option(metavar="ROLE=CODE", help=_CONTROL_HELP)]
Function = Annotated[str | None, Option(metavar="MODULE:OBJECT", help=_FUNCTION_HELP)]
On = Annotated[str | None, Option(help=_MEASURE_HELP)]
Force = Annotated[bool, Option("--force", help="Overwrite existing output files.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained HTML report.")]
Task = Annotated[list[str] | None, Option(metavar="TEXT", help=_TASK_HELP)]
Tasks = Annotated[Path | None, Option(metavar="FILE", help=_TASKS_HELP)]
Where = Annotated[list[str] | None, Option(metavar="FILTER", help=_WHERE_HELP)]
PairConcurrency = Annotated[int, Option(help="The number of pairs to run concurrently.")]
MaxCalls = Annotated[int | None, Option(metavar="N", min=1, help="The maximum total number of model calls.")]
DryRun = Annotated[bool, Option("--dry-run", help="Validate the arguments and estimate the cost, without running.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Skip the confirmation prompt.")]


def parse_use(pairs: list[str] | None) -> dict[str, str]:
    """Return ROLE=IMPL `pairs` as a mapping. Raise BadInput if one is malformed or repeats a role."""
    return _parse_pairs(pairs, "--use", "ROLE=IMPL", "memory=off", ignores_case=True)


def parse_tools(pairs: list[str] | None) -> dict[str, str]:
    """Return NAME=KIND `pairs` as a mapping. Raise BadInput if one is malformed or repeats a name."""
    return _parse_pairs(pairs, "--tool", "NAME=KIND", "search=pure")


def parse_tags(pairs: list[str] | None) -> dict[str, str]:
    """Return KEY=VALUE `pairs` as a mapping. Raise BadInput if one is malformed or repeats a key."""
    return _parse_pairs(pairs, "--tag", "KEY=VALUE", "version=3")


def parse_control(pairs: list[str] | None) -> dict[str, str]:
    """Return ROLE=module:object `pairs` as a mapping. Raise BadInput if one is malformed or repeats a role."""
    return _parse_pairs(pairs, "--control", "ROLE=module:object", "team=old_team:build")


def _parse_pairs(
    pairs: list[str] | None, flag: str, syntax: str, example: str, *, ignores_case: bool = False
) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs or ():
        name, _, value = (part.strip() for part in pair.partition("="))
        if not (name and value):
            raise BadInput(f"{flag} {pair!r} is not {syntax}; write it like {flag} {example}")
        if (key := name.lower() if ignores_case else name) in values:
            raise BadInput(f"{flag} names {name} twice; keep one")
        values[key] = value
    return values
