"""`run`, `play` and `resume`."""

from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.process import run_async
from fabula.cli.tagging import Tags, parse_tags
from fabula.cli.tool_prompt import run_with_tool_kinds
lazy from fabula.agents.code_references import load_cast
lazy from fabula.agents.kind import LIFE, TEAM
lazy from fabula.api.episodes import play, play_on, play_team, resume, run, run_cast, run_team
lazy from fabula.api.life import life_play_on
lazy from fabula.cli.life_player import LifeTerminal
lazy from fabula.cli.story_player import StoryTerminal
lazy from fabula.cli.team_player import TeamTerminal, can_prompt
lazy from fabula.cli.watcher import EpisodePrinter
lazy from fabula.engine.player_session import get_waiting_kind

_CAST_HELP = "Run your own actors: one role's actor, or a mapping of roles to actors. Repeatable."
_INPUT_HELP = "A first message for --cast: TYPE=JSON, TYPE alone, or module:object. Repeatable."


def run_episode(
    scenario: Annotated[
        str | None, Argument(metavar="SCENARIO", help="A persona or life issue (name or file). Default: lighthouse.")
    ] = None,
    goal: Annotated[str | None, Option(help="Run a life episode for this free-text goal.")] = None,
    domain: options.Domain = None,
    habits: options.Habits = None,
    change: Annotated[str | None, Option(help="The counterfactual to apply in a life episode, or none.")] = None,
    team: Annotated[str | None, Option(metavar="MODULE:OBJECT", help="Run this AutoGen AgentChat team.")] = None,
    task: Annotated[str | None, Option(help="The task for --team.")] = None,
    actors: Annotated[list[str] | None, Option("--cast", metavar="[ROLE=]MODULE:OBJECT", help=_CAST_HELP)] = None,
    inputs: Annotated[list[str] | None, Option("--input", metavar="TYPE=JSON", help=_INPUT_HELP)] = None,
    model: options.Model = None,
    turns: options.Turns = None,
    seed: options.Seed = 0,
    use: options.Use = None,
    intake: options.Intake = None,
    tools: options.Tools = None,
    tags: Tags = None,
    allow: options.Allow = None,
    config: options.Config = None,
    detach: options.Detach = False,
    json: options.Json = False,
) -> None:
    """Run and score one episode with a simulated user.

    A persona starts a story. The 24 built-in personas include allotment, auditor, greenhouse, joiner, kiln, unsent and
    waiting. A life issue is a planning task, such as travel_007, shopping_042, health_007 or renovation_013. With
    --team and --task, or --cast and --input, your own agents run instead.
    """
    printer, roles = EpisodePrinter(json=json), options.parse_use(use)
    common: dict[str, Any] = {"model": model, "turns": turns, "seed": seed, "allow": allow or (), "config": config}
    common |= {"tools": options.parse_tools(tools), "tags": parse_tags(tags)}
    launch: dict[str, Any] = {"detach": detach, "on_event": printer.on_event}
    if actors:
        other_values: dict[str, object] = {
            "SCENARIO": scenario,
            "--goal": goal,
            "--domain": domain,
            "--habits": habits,
            "--use": use,
        }
        other_values |= {"--change": change, "--team": team, "--task": task, "--intake": intake}
        other_values |= {"--turns": common.pop("turns")}
        if flags := [flag for flag, value in other_values.items() if value is not None]:
            raise BadInput(f"{flags[0]} does not apply to --cast; remove one of them")
        job = run_cast(_parse_cast(actors), inputs or (), **common, **launch)
    elif inputs:
        raise BadInput("--input needs --cast; add --cast ROLE=module:Actor or --cast module:CAST")
    elif team is None and task is None:
        common |= launch
        job = run(scenario, goal=goal, domain=domain, habits=habits, change=change, use=roles, intake=intake, **common)
    elif team and task and not (scenario or intake or goal or domain or habits or change):
        if TEAM in roles:
            raise BadInput("--use names the team, which --team gives; name one of its agents, or use --model")
        if can_prompt(json=json) and not detach:
            terminal = TeamTerminal()
            terminal.run_and_exit(terminal.play(play_team(team, task, use=roles, on_event=terminal.on_event, **common)))
        job = run_team(team, task, use=roles, **common, **launch)
    else:
        raise BadInput("--team and --task go together, and with no persona, life option or --intake")
    printer.run_and_exit(job)


def _parse_cast(values: list[str]) -> dict[str, Any]:
    """Return the actors in the --cast `values` by role. A ROLE=module:Actor overrides that role in a mapping."""
    mapped_actors: dict[str, Any] = {}
    named_actors: dict[str, Any] = {}
    for value in values:
        role, separator, actor = (part.strip() for part in value.partition("="))
        if ":" not in (actor if separator else value):
            raise BadInput(f"--cast {value!r} is neither ROLE=module:Actor nor module:CAST, a mapping of roles")
        actors, additions = (named_actors, {role: actor}) if separator else (mapped_actors, load_cast(value))
        if repeated_roles := actors.keys() & additions.keys():
            raise BadInput(f"--cast names the role {min(repeated_roles)} twice; keep one")
        actors |= additions
    return mapped_actors | named_actors


def play_story(
    about: Annotated[str | None, Argument(metavar="ABOUT", help="The story's topic. Default: prompt for it.")] = None,
    boundaries: Annotated[
        list[str] | None, Option("--boundary", metavar="TEXT", help="A topic that the story must avoid.")
    ] = None,
    keywords: Annotated[
        list[str] | None, Option("--keyword", metavar="TEXT", help="An element to include in the story.")
    ] = None,
    profile: Annotated[str, Option(help="Background information about you.")] = "",
    language: Annotated[str, Option(help="The story's language. Default: that of your input.")] = "",
    model: options.Model = None,
    turns: options.Turns = None,
    seed: options.Seed = 0,
    use: options.Use = None,
    intake: options.Intake = None,
    tags: Tags = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Play an interactive story in the terminal. Type /pause or /leave at any time to stop."""
    terminal, roles = StoryTerminal(json=json), options.parse_use(use)
    topic, extra_boundaries = (about, []) if about else run_async(terminal.prompt_for_topic())
    story = play(
        topic,
        profile=profile,
        boundaries=[*(boundaries or ()), *extra_boundaries],
        keywords=keywords or (),
        language=language,
        model=model,
        turns=turns,
        seed=seed,
        use=roles,
        intake=intake,
        tags=parse_tags(tags),
        allow=allow or (),
        config=config,
        on_event=terminal.on_event,
        on_text=terminal.on_text,
    )
    terminal.run_and_exit(terminal.play(story))


def resume_episode(
    episode: options.Episode,
    say: Annotated[str | None, Option(metavar="TEXT", help="Answer a team that waits for a person.")] = None,
    leave: Annotated[bool, Option("--leave", help="End the episode of a team that waits for a person.")] = False,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    allow: options.Allow = None,
    config: options.Config = None,
    detach: options.Detach = False,
    json: options.Json = False,
) -> None:
    """Continue a stopped episode. Completed model calls are not repeated."""
    common: dict[str, Any] = {"allow": allow or (), "config": config}
    declared: dict[str, Any] = {"tools": options.parse_tools(tools), "allow_side_effects": allow_side_effects or ()}
    kind = None if detach or leave or say is not None else run_async(get_waiting_kind(episode))
    if not kind or (kind.name == TEAM and not can_prompt(json=json)):
        printer = EpisodePrinter(json=json, allow=allow or ())
        common |= {"say": say, "leave": leave, "on_event": printer.on_event, "detach": detach}

        def run_with_kinds(kinds: dict[str, str]) -> NoReturn:
            declared["tools"] = kinds
            printer.run_and_exit(resume(episode, **common, **declared))

        run_with_tool_kinds(run_with_kinds, tools, json=json)
    if kind.name == LIFE:
        if tools or allow_side_effects:
            raise BadInput("--tool and --allow-side-effects do not apply to an interactive life episode")
        life_terminal = LifeTerminal(json=json)
        life_terminal.run_and_exit(life_terminal.play(life_play_on(episode, on_event=life_terminal.on_event, **common)))
    terminal = TeamTerminal() if kind.name == TEAM else StoryTerminal(json=json)
    on_text = terminal.on_text if isinstance(terminal, StoryTerminal) else None
    session: Any = play_on(episode, on_event=terminal.on_event, on_text=on_text, **common, **declared)
    terminal.run_and_exit(terminal.play(session))
