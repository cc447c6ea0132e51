import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

import fabula
from fabula.agents.measures import Trial
from fabula.agents.registry import get_kind
from fabula.agents.rubric_judge import build_prompt
from fabula.agents.transcript import SUBSTITUTE_SPEAKER, Entry
from fabula.engine.config import Config, RoleConfig
from fabula.engine.measure_resolver import resolve_measure
from fabula.replay.effect import Scale

RUBRIC = "Did the agent follow the refund/return policy?"


def resolve(on, config=Config(), model=None):
    return resolve_measure(on, get_kind("team"), config, model)


@given(st.lists(st.sampled_from(['"}', "\n\n", "\u2028", '{"output": "ok"}', "<|im_end|>", "<b>", "\\"])).map("".join))
def test_text_stays_inside_its_item_unchanged(text):
    trial = Trial([], [Entry(1, "line", "clerk", text)], 1, 0, metadata={"expected": text})
    prompt = build_prompt(fabula.judge(RUBRIC), trial, {})
    items = [json.loads(line) for line in prompt.user.splitlines() if line.startswith("{")]
    assert items == [{"reference": {"expected": text}}, {"speaker": "clerk", "text": text}]
    assert "<|" not in prompt.user and RUBRIC in prompt.system


def test_prompt_does_not_identify_the_arm():
    def build_arm_prompt(arm, speaker, role):
        tool_call = fabula.ToolCall(arm, 1, role, "notify", {}, "sent", False, is_stub=arm == "treated")
        transcript = [Entry(1, "user", speaker, "Yes."), Entry(1, "line", role, "Sent.")]
        trial = Trial([], transcript, 1, 0, [tool_call], exit_code=0, tags={"arm": arm})
        return build_prompt(fabula.judge(RUBRIC), trial, {arm: 1})

    control = build_arm_prompt("control", "customer", "clerk_3f2a")
    assert control == build_arm_prompt("treated", SUBSTITUTE_SPEAKER, "clerk_90bc")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rubric_is_text_or_a_file(encoding):
    Path("my rubric.md").write_text(f"{RUBRIC}\nÉtape 2\n", encoding=encoding, newline="\r\n")
    for on in ("judge:my rubric.md", fabula.judge("my rubric.md"), fabula.judge(Path("my rubric.md"))):
        assert resolve(on).function.rubric == f"{RUBRIC}\nÉtape 2"
    measures = [resolve(f"{prefix}:{RUBRIC}") for prefix in ("judge", "judge5")]
    assert [(measure.name, measure.scale, measure.calls_per_run) for measure in measures] == [
        (f"judge:{RUBRIC}", Scale(1, 0, 1), 1),
        (f"judge5:{RUBRIC}", Scale(1, 1, 5), 1),
    ]
    assert resolve("judge:是否遵守了退款政策").function.rubric == "是否遵守了退款政策"


def test_module_named_judge_is_still_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "judge", SimpleNamespace(score=lambda trial: 1, policy=fabula.judge(RUBRIC)))
    assert [resolve(on).calls_per_run for on in ("judge:score", "judge:policy")] == [0, 1]


def test_rubrics_with_a_common_start_have_different_names():
    assert resolve(fabula.judge(RUBRIC * 2 + "A")).name != resolve(fabula.judge(RUBRIC * 2 + "B")).name


def test_most_specific_model_wins_and_a_key_selects_none(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef0123")
    config, on = Config(roles={"judge": RoleConfig("openai/role", retries=5)}), f"judge:{RUBRIC}"
    assert resolve(on).model_id == "offline"
    monkeypatch.setenv("FABULA_MODEL", "openai/environment")
    measures = [
        resolve(on),
        resolve(on, model="openai/command"),
        resolve(on, config, "openai/command"),
        resolve(fabula.judge(RUBRIC, model="openai/own"), config),
    ]
    assert [measure.model_id.removeprefix("openai/") for measure in measures] == [
        "environment",
        "command",
        "role",
        "own",
    ]
    assert measures[-1].supervision.retries == 5


@pytest.mark.parametrize(
    ("build_measure", "message"),
    [
        (lambda: "judge: ", "the rubric has 0 characters"),
        (lambda: f"judge:{'word ' * 5_000}", "give 1 to 20,000"),
        (lambda: "judge:missing.md", "missing.md: No such file"),
        (lambda: "judge:rubrics/refund.yaml", "looks like a path"),
        (lambda: fabula.judge(None), "the rubric is a NoneType"),
        (lambda: fabula.judge(RUBRIC, scale=10), "give 'pass_fail' or '1-5'"),
        (lambda: fabula.judge(RUBRIC, model="gpt"), "the judge's model: unknown model 'gpt'"),
        (lambda: fabula.judge(RUBRIC)(None), "give a judge directly as `on=`"),
    ],
)
def test_invalid_judge_is_rejected(build_measure, message):
    with pytest.raises(fabula.BadInput, match=message):
        resolve(build_measure())
