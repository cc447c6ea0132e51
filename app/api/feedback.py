"""Adds delayed feedback to an episode that has ended."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from fabula.agents.feedback import (
    DelayedFeedback,
    FeedbackDecomposer,
    FeedbackRead,
    list_epilogue_messages,
    list_feedback,
)
from fabula.agents.life.outcomes import deduplicate_reports, find_domain, list_feedback_reports
from fabula.agents.models.choice import OFFLINE
from fabula.agents.models.model import Model
from fabula.agents.registry import get_codec, get_kind
from fabula.agents.roles import FALL_BACK
from fabula.agents.validation import reraise_as_bad_input, validate_names, validate_text
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.runtime.epilogue import open_epilogue
from fabula.bus.storage.episode_names import EpisodeName
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.host import Host
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.runtime import open_runtime
from fabula.policies.life import outcomes
from fabula.policies.life.feedback_parser import extract_events, extract_traits
from fabula.policies.life.outcomes import Signals
from fabula.scenarios import documents
from fabula.scenarios.conversion import convert

MAX_CHARACTERS = 10_000
_CONTRADICTION_THRESHOLD = 0.5  # as a fraction of a signal's range


class FeedbackResult(ShortRepr, Struct, frozen=True):
    """The merged feedback. The latest value of each signal wins; `contradicted` lists those that it reversed.

    `read` and `about` are the signals and subjects extracted from this feedback. If the model failed to parse it,
    `reader` is "keywords" and `failure` is the cause. `subjects` lists all valid subjects. A repeat is logged, and has
    no effect.
    """

    episode: str
    read: dict[str, float]
    about: list[str]
    subjects: list[str]
    reader: str
    failure: str
    is_repeat: bool
    reports: int
    outcome: dict[str, float]
    utility: float | None
    missing: list[str]
    contradicted: list[str]


async def feedback(
    episode: EpisodeName,
    text: str = "",
    signals: Mapping[str, Any] | str | Path | None = None,
    *,
    about: Iterable[str] = (),
    model: str | None = None,
    config: ConfigSource = None,
) -> FeedbackResult:
    """Append a user's delayed feedback to the log of `episode`, and return all of its feedback merged.

    Pass free `text`, `signals` such as `{"regret": 0.7}` (or the path of a file of them), or both. `model` parses the
    text; without one, keyword rules do. For a life episode, `about` lists the domain traits that the feedback reveals,
    or "shock", "drift" or "mishap". `config` is the configuration or its path. Raise BadInput if the feedback is empty
    or invalid, or the episode has not ended.
    """
    settings = load_config(config)
    text = validate_text(text, "the feedback", MAX_CHARACTERS, min_length=0)
    with reraise_as_bad_input():
        raw_signals = documents.read_document(Path(signals)) if isinstance(signals, str | Path) else signals
        source = "the signals" if raw_signals is signals else str(signals)
        parsed_signals = convert(_normalize_signals(raw_signals), Signals, source)
    if not (text or parsed_signals.reported or about):
        raise BadInput("there is no feedback; give its text, or `signals=`")
    resolver = RoleResolver(settings, model)
    choice = resolver.resolve_model("oracle", resolver.default_model)
    async with open_runtime() as runtime:
        episode_id, summary = await runtime.store.find(episode)
        client = None if choice.id == OFFLINE else Host(runtime, settings, {}).get_client(choice)
        if client:
            await client.open()
        codec, budgets = get_codec(summary.cast), settings.limits.budgets
        async with open_epilogue(runtime.store, episode_id, codec, FALL_BACK, budgets) as epilogue:
            subjects = get_kind(summary.cast).list_feedback_subjects(history := epilogue.history)
            if about and not subjects:
                raise BadInput("`about=` applies only to a life episode; omit it")
            named_subjects = validate_names(about, subjects, "trait or event", "`about=`")
            message = DelayedFeedback(text, parsed_signals, tuple(named_subjects))
            (reading,) = await epilogue.run_actor(FeedbackDecomposer(Model(choice, client), subjects), message)
    assert isinstance(reading, FeedbackRead)
    domain = find_domain(history)
    keyword_subjects = [*(extract_traits([text], domain) if domain else ()), *sorted(extract_events([text]))]
    reports = deduplicate_reports([*list_feedback_reports(history), (text, reading.signals)])
    merged = outcomes.merge_signals(report for _, report in reports)
    return FeedbackResult(
        episode=episode_id,
        read=reading.signals.reported,
        about=[name for name in dict.fromkeys([*reading.about, *keyword_subjects]) if name in subjects],
        subjects=list(subjects),
        reader=reading.reader,
        failure=epilogue.failure,
        is_repeat=message in list_feedback(history) and reading in list_epilogue_messages(history, FeedbackRead),
        reports=len(list_feedback(history)) + 1,
        outcome=merged.reported,
        utility=outcomes.compute_utility(merged, settings.utility),
        missing=[name for name in outcomes.Weights.__struct_fields__ if name not in merged.reported],
        contradicted=[name for name in merged.reported if _is_contradicted(name, merged, reports)],
    )


def _is_contradicted(name: str, merged: Signals, reports: Iterable[tuple[str, Signals]]) -> bool:
    """Return True if one of `reports` gives the signal `name` a value far from its value in `merged`."""
    value_range = {"explicit_satisfaction": 4, "trust_delta": 2, "time_to_feedback_days": float("inf")}.get(name, 1)
    value, threshold = merged.reported[name], _CONTRADICTION_THRESHOLD * value_range
    return any(abs(signals.reported.get(name, value) - value) >= threshold for _, signals in reports)


def _normalize_signals(signals: Any) -> Any:
    """Return `signals` without empty values, and with booleans as "1" or "0". Return a non-mapping unchanged."""
    if not isinstance(signals, Mapping):
        return signals
    booleans = {"true": "1", "yes": "1", "false": "0", "no": "0"}
    texts = {name: str(value).strip().lower() for name, value in signals.items() if value not in (None, "")}
    return {name: booleans.get(text, text) for name, text in texts.items()}
