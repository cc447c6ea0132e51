"""Runs a rubric judge on an episode, and records its call and its verdict in that episode's log."""

import logging
from collections.abc import Sequence

from fabula.agents.feedback import list_epilogue_messages
from fabula.agents.measures import Measure, Measurement, Trial
from fabula.agents.models.choice import OFFLINE
from fabula.agents.models.model import Model, Prompt
from fabula.agents.registry import get_codec
from fabula.agents.rubric_judge import (
    MAX_PROMPT_CHARACTERS,
    RubricJudge,
    RubricJudgeActor,
    RubricVerdict,
    VerdictRequested,
    build_prompt,
)
from fabula.bus.errors import BadInput, Blocked, BudgetExhausted
from fabula.bus.log.requests import compute_key
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.epilogue import open_epilogue
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.config import Config
from fabula.engine.episode_report import count_preceding_entries
from fabula.engine.host import Host
from fabula.engine.runtime import Runtime

_TOO_LONG = f"the judge's input exceeds {MAX_PROMPT_CHARACTERS:,} characters"
_STAND_IN_WARNING = (
    "The judge is the `offline` stand-in, whose verdicts are random. Set its model under [roles.judge] in fabula.toml."
)


class JudgeRunner:
    """`budgets` apply in addition to those in `config`."""

    def __init__(self, runtime: Runtime, config: Config, budgets: Sequence[Budget]) -> None:
        self._runtime, self._host = runtime, Host(runtime, config, {})
        self._budgets = (*self._host.budgets, *budgets)

    async def check_judge(self, measure: Measure, log: ExportedLog | None) -> None:
        """Raise BadInput if the model of `measure` lacks a key, a price or its files, or `log` is too long for it."""
        try:
            if client := self._build_model(measure).client:
                await client.open()
        except BadInput as error:
            raise BadInput(f"`on=`: the judge cannot use {measure.model_id}: {error}") from None
        if log and not _build_limited_prompt(measure, log):
            raise BadInput(f"`on=`: for episode {log.episode}, {_TOO_LONG}; give a function as the measure")
        if measure.model_id == OFFLINE and _STAND_IN_WARNING not in self._runtime.logged_warnings:
            self._runtime.logged_warnings.add(_STAND_IN_WARNING)
            logging.getLogger("fabula").warning(_STAND_IN_WARNING)

    async def judge_episode(self, measure: Measure, log: ExportedLog) -> tuple[Measurement, Usage]:
        """Return the score of `log`, or the reason why it has none, and the usage. Raise BadInput for a rejected key.

        A call is shared only among runs with one sample number. Otherwise a single random verdict would count as that
        of many independent samples, and the interval would be too narrow.
        """
        assert isinstance(measure.function, RubricJudge)
        if not (prompt := _build_limited_prompt(measure, log)):
            return Measurement(None, _TOO_LONG), Usage()
        model, history = self._build_model(measure), log.history
        key = compute_key(prompt, model.choice, model.client and model.client.endpoint_id)
        for logged in list_epilogue_messages(history, RubricVerdict):
            if logged.key == key and logged.score is not None:
                return Measurement(float(logged.score)), Usage(reused_calls=1)
        actor, sample = RubricJudgeActor(model, prompt, measure.function.scale), history.get_start().sample
        store, codec = self._runtime.store, get_codec(history.start.cast)
        async with open_epilogue(store, log.episode, codec, measure.supervision, self._budgets, sample) as epilogue:
            try:
                (verdict,) = await epilogue.run_actor(actor, VerdictRequested(key))
            except BudgetExhausted as error:
                return Measurement(None, f"not judged ({error})"), epilogue.usage
            except Blocked as error:
                raise BadInput(f"`on=`: the judge cannot use {model.name}: {error}") from None
        assert isinstance(verdict, RubricVerdict)
        if verdict.score is None:
            return Measurement(None, f"the judge failed ({verdict.reason[:200]})"), epilogue.usage
        return Measurement(float(verdict.score)), epilogue.usage

    def _build_model(self, measure: Measure) -> Model:
        assert measure.model
        return Model(measure.model, self._host.get_client(measure.model))


def _build_limited_prompt(measure: Measure, log: ExportedLog) -> Prompt | None:
    """Return None if the prompt is too long. It is never truncated, because the omitted part may decide the verdict."""
    assert isinstance(measure.function, RubricJudge)
    trial = Trial.from_history(log.history, log.paragraphs)
    prompt = build_prompt(measure.function, trial, count_preceding_entries(log.history, trial.tool_calls))
    return prompt if len(prompt.user) <= MAX_PROMPT_CHARACTERS else None
