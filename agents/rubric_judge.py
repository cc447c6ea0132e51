"""A measure that has a model grade a run against the user's rubric. It acts in the epilogue of that run."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn

from msgspec import Struct

from fabula.agents.measures import Trial
from fabula.agents.members import get_role_stem
from fabula.agents.models.model import Model, Prompt
from fabula.agents.models.schema import hint_length
from fabula.agents.program.messages import OUTPUT_SPEAKER
from fabula.agents.prompts import render_prompt
from fabula.agents.rubrics import load_rubric
from fabula.agents.tools.records import ToolCall
from fabula.agents.transcript import USER, Entry
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Message
from fabula.bus.log.redaction import Redactor
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import CallFailed, Context
from fabula.replay.effect import Scale

JudgeScale = Literal["pass_fail", "1-5"]
SCALES: Mapping[JudgeScale, Scale] = {"pass_fail": Scale(1, 0, 1), "1-5": Scale(1, 1, 5)}
MAX_PROMPT_CHARACTERS = 400_000
_MAX_TOKENS = 1_000


class RubricJudge(Struct, frozen=True):
    """The result of `judge`. It has the type of a measure, but only an experiment can run it."""

    rubric: str
    model: str | None
    scale: JudgeScale

    def __call__(self, trial: Trial) -> NoReturn:
        raise BadInput("give a judge directly as `on=`; inside another measure, its calls could not be recorded")


def judge(rubric: str | os.PathLike[str], *, model: str | None = None, scale: JudgeScale = "pass_fail") -> RubricJudge:
    """Return a measure, for `on=`, that has a model grade each run against `rubric`: a text, or the path of a file.

    With the `scale` "pass_fail" the value is 1 or 0, and with "1-5" it is 1 to 5. `model` defaults to that of
    `[roles.judge]` in fabula.toml, and then to the default model. Raise BadInput if an argument is invalid.
    """
    if not (isinstance(scale, str) and scale in SCALES):
        raise BadInput(f"fabula.judge: scale is {scale!r}; give {' or '.join(map(repr, SCALES))}")
    if not (model is None or (isinstance(model, str) and model.strip())):
        raise BadInput(f"fabula.judge: model is {model!r}; give provider/name, or a name from fabula.toml")
    return RubricJudge(load_rubric(rubric), model, scale)


class VerdictRequested(Message, frozen=True, tag="verdict_requested"):
    """`key` identifies the prompt, the model and its settings. The call has the prompt itself."""

    key: str


class RubricVerdict(Message, frozen=True, tag="rubric_verdict"):
    """The answer to the request with `key`. If `score` is None, `reason` is the error of the last call."""

    key: str
    score: int | None
    reason: str
    model: str
    stand_in: bool


class PassFailAnswer(Struct):
    assessment: Annotated[str, hint_length(600)]  # first, so that the model reasons before it grades
    verdict: Literal["pass", "fail"]

    @property
    def score(self) -> int:
        return int(self.verdict == "pass")


class FivePointAnswer(Struct):
    assessment: Annotated[str, hint_length(600)]
    score: Literal[1, 2, 3, 4, 5]


class RubricJudgeActor(Actor[None]):
    acts_on = (VerdictRequested,)
    sends = (RubricVerdict,)

    def __init__(self, model: Model, prompt: Prompt, scale: JudgeScale) -> None:
        self._model, self._prompt = model, prompt
        self._answer_type: type[Any] = PassFailAnswer if scale == "pass_fail" else FivePointAnswer

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, VerdictRequested)
        model = self._model
        try:
            answer = await model.ask(
                context, "judge", self._prompt, self._answer_type, temperature=0.0, max_tokens=_MAX_TOKENS
            )
        except CallFailed as failure:  # a fallback event would count among the run's own
            return [RubricVerdict(message.key, None, str(failure), model.name, model.is_offline)]
        return [RubricVerdict(message.key, answer.score, answer.assessment, model.name, model.is_offline)]


def build_prompt(rubric_judge: RubricJudge, trial: Trial, entries_before: Mapping[str, int]) -> Prompt:
    """`entries_before` has the position of each tool call in the transcript, by its id."""
    items = map(encode_item, _iterate_items(trial, entries_before))
    prompt = render_prompt("rubric_judge", "judge", rubric=rubric_judge.rubric, scale=rubric_judge.scale, items=items)
    return Prompt(*map(Redactor().redact, prompt))


def _iterate_items(trial: Trial, entries_before: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    """Yield what the judge sees. It excludes whatever would identify the arm: tags, ids, models, stubs, stand-ins."""
    if trial.task is not None:
        yield {"task": trial.task}
    if trial.metadata:
        yield {"reference": trial.metadata}
    get_name = str if trial.exit_code is None else get_role_stem  # a program's role has a hash of its prompt
    first_index = 1 if trial.task not in (None, "") else 0  # the first entry repeats the task
    positions: list[tuple[int, Entry | ToolCall]] = [(entries_before[call.id], call) for call in trial.tool_calls]
    positions += enumerate(trial.transcript[first_index:], first_index)
    for _, step in sorted(positions, key=lambda position: position[0]):
        if isinstance(step, ToolCall):
            result = {"error" if step.is_error else "result": step.result}
            yield {"tool": step.name, "caller": get_name(step.role), "arguments": step.arguments} | result
        elif (step.kind, step.speaker) != ("action", OUTPUT_SPEAKER):
            yield {"speaker": USER if step.kind in ("user", "action") else get_name(step.speaker), "text": step.text}
    if trial.exit_code is not None:
        yield {"output": trial.output, "exit_code": trial.exit_code}


def encode_item(item: dict[str, Any]) -> str:
    """In one line of JSON, no text can pose as another item. `<|` is escaped, as it opens a chat template's tokens."""
    text = json.dumps(item, ensure_ascii=False)
    return text.replace("<|", "\\u003c|").translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
