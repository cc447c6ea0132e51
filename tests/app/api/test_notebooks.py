"""What a notebook needs from the Python API: short displays, data frames, and results in place of episode ids."""

import ast
import inspect
import re
import sys
import typing
from annotationlib import Format
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import msgspec
import pandas
import pytest
from msgspec.structs import replace

import fabula
import fabula.replay.verify
from fabula import BadInput, aio, do, testing
from fabula.bus.display import MAX_REPR_LENGTH, ShortRepr
from fabula.policies.credit.finding import Culprit
from fabula.replay.effect import Arm
from support.experiment_results import build_ablation, build_comparison, build_row, build_task
from support.order_team import MARKUP

PUBLIC_FUNCTIONS = {name: function for name in aio.__all__ if inspect.isfunction(function := getattr(aio, name))}
EPISODE_PARAMETERS = [
    (name, parameter)
    for name, function in (PUBLIC_FUNCTIONS | {"assert_replays": testing.assert_replays}).items()
    for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    if parameter.name in ("episode", "episodes", "a", "b")
]
OTHER_ARGUMENTS = {
    "ablate": {"on": lambda trial: 0, "off": ["clerk"]},
    "artifact": {"number": 1},
    "call": {"call_id": "1.narrator.call1"},
    "compare": {"baseline": {"turns": 1}, "candidate": {"turns": 2}},
    "effect": {"say": "I leave"},
    "export_log": {"out": "log.jsonl"},
    "feedback": {"text": "It went well"},
    "life_failures": {"out": "failures.csv"},
    "reask": {"model": "offline"},
    "state": {"role": "memory"},
    "tag": {"tags": {"version": 3}},
    "why": {"event": "1.narrator.1"},
}


@pytest.mark.parametrize(("name", "parameter"), EPISODE_PARAMETERS, ids=lambda value: getattr(value, "name", value))
def test_every_function_looks_up_the_episode_of_a_result(name, parameter):
    assert re.search("EpisodeName|LogSource|EpisodeSelection", parameter.annotation)
    if name == "life_train":
        return  # it needs PyTorch
    arguments = OTHER_ARGUMENTS.get(name, {}) | {parameter.name: Arm("0123456789ab", None)}
    if parameter.name == "b":
        arguments["a"] = fabula.run(turns=1)
    with pytest.raises(BadInput, match="there is no episode '0123456789ab'"):
        value = (getattr(fabula, name, None) or getattr(testing, name))(**arguments)
        value.__enter__() if isinstance(value, AbstractContextManager) else next(value)


async def test_results_and_sessions_name_their_episode():
    async with aio.play("A lighthouse") as story:
        await story.reply()
    report = await aio.show(story)
    fork = await aio.fork(report, at=0)
    assert [node.episode for node in await aio.forks(fork)] == [story.episode, fork.episode]
    assert (await aio.delete(fork)).episode == fork.episode
    with pytest.raises(BadInput, match="a list is not an episode"):
        await aio.show([story.episode])


def test_replay_is_a_function_and_a_package():
    result = fabula.run(turns=1)
    assert fabula.replay(result).identical and aio.replay is aio.verify
    assert fabula.replay.verify is sys.modules["fabula.replay.verify"]
    assert "check_tools" in inspect.signature(fabula.replay).parameters


def test_every_public_result_has_a_short_repr():
    result_types = {fabula.Trial}
    for name, function in PUBLIC_FUNCTIONS.items():
        with suppress(ImportError if name == "life_train" else ()):
            result_types.add(typing.get_type_hints(function)["return"])
    structs = [item for item in result_types if isinstance(item, msgspec.StructMeta)]
    assert len(structs) > 25
    assert [item for item in structs if not issubclass(item, ShortRepr)] == []


def test_repr_keeps_the_answer_and_abbreviates_the_rest():
    comparison = build_comparison([build_task(f"{index} {'x' * 999}", 1, 0) for index in range(99)], effect=1 / 3)
    assert repr(comparison).startswith("Comparison(on='success', effect=0.3333, low=0.1, high=0.4, significant=True")
    assert "regressions=<99 items>" in repr(comparison)
    result = fabula.run(turns=2, tags={f"key{index}": "x" * 99 for index in range(20)})
    diff = fabula.diff(fabula.fork(result, say="I leave", at=1))
    for value in (comparison, comparison.tasks[0], result, fabula.show(result), diff, fabula.replay(result)):
        assert len(repr(value)) <= MAX_REPR_LENGTH
    assert repr(result).startswith(f"Result(episode='{result.episode}', status='completed'")
    assert "stand_in=True" in repr(result)


def test_html_displays_escape_their_text():
    result = fabula.run(turns=1, tags={"note": MARKUP})
    fork = fabula.fork(result, say=MARKUP, at=1)
    experiments = build_comparison([], on=MARKUP), build_ablation([build_row(MARKUP)])
    for value in (fabula.ls(), fabula.show(fork), fabula.diff(fork), *experiments):
        html = value._repr_html_()
        assert "<table" in html and "&lt;" in html and "<img" not in html


def test_list_of_episodes_becomes_a_data_frame():
    assert fabula.ls().to_dataframe().empty
    results = [fabula.run(turns=1, tags={"version": version}) for version in (1, 2)]
    listed = fabula.ls(3)
    assert isinstance(listed, list) and msgspec.json.decode(msgspec.json.encode(listed))[0]["tags"] == {"version": 2}
    assert tuple(pandas.DataFrame(listed).columns) == fabula.Result.__struct_fields__
    frame = listed.to_dataframe().sort_values("tags.version")
    assert frame["episode"].tolist() == [result.episode for result in results]
    assert frame["scores.story_q"].tolist() == [result.scores.story_q for result in results]
    assert frame["created"].dt.year[0] == results[0].created.year


def test_experiments_become_data_frames(monkeypatch):
    comparison = build_comparison([build_task("a", 1, 0), build_task("b", 1, None)])
    assert comparison.to_dataframe().set_index("task")["effect"].dropna().to_dict() == {"a": -1}
    assert comparison.to_dataframe("pair")["control.utility"].isna().tolist() == [False, True]
    assert build_ablation([build_row("no memory")]).to_dataframe().iloc[0, :2].tolist() == ["no memory", 0.25]
    with pytest.raises(BadInput, match="`by=`"):
        comparison.to_dataframe("run")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        comparison.to_dataframe()


def test_attribution_has_a_row_for_each_factor_or_culprit():
    attribution = fabula.attribute(fabula.run(turns=1), factors={"exit": [do.Say("I leave", turn=1)]}, budget=4)
    assert attribution.to_dataframe().set_index("factor")["effect"].dropna().to_dict() == attribution.preventability
    assert repr(attribution).startswith(f"Attribution(episode='{attribution.episode}', on='story_q'")
    assert "needs_human_review=True" in repr(replace(attribution, needs_human_review=True))
    culprits = [Culprit("clerk", 1, "1.team.call1", excerpt=MARKUP, interval=(0.5, 1)), Culprit("judge", 2, "2.team.1")]
    attribution = replace(attribution, culprits=culprits)
    assert attribution.to_dataframe().set_index("role")["low"].dropna().to_dict() == {"clerk": 0.5}
    assert "&lt;img" in attribution._repr_html_()


def test_no_error_below_the_command_line_names_a_flag():
    root, found = Path(__file__).parents[3], []
    directories = ("agents", "app/api", "app/engine", "bus", "lab", "policies", "replay", "scenarios")
    for path in (path for directory in directories for path in (root / directory).rglob("*.py")):
        if re.search(r"[ `]--[a-z]", source := path.read_text()):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
            found += [flag for node in constants for flag in re.findall(r"[ `](--[a-z-]+)", str(node.value))]
    assert set(found) <= {"--no-log-samples", "--fix", "--fabula-update"}  # of Inspect, Redis and pytest
