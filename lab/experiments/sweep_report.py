"""Aggregates a sweep's episodes and verdicts into a report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from msgspec import Struct

from fabula.agents.messages import Aside, Finding, Judged, Reply
from fabula.agents.transcript import Entry, build_transcript
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Call, Fallback
from fabula.bus.log.history import History
from fabula.bus.log.summary import Usage
from fabula.engine.usage import sum_uncached_usage
from fabula.lab.statistics.ablation_table import AblationRow, AblationRun, build_ablation_row
from fabula.lab.statistics.calibration import Calibration, calibrate
from fabula.lab.statistics.score_files import Score
from fabula.policies.story import rubric
from fabula.replay.effect import Arm, Scale

_MEASURED_ROLES = ("architect", "narrator", "memory", "pacing", "planning", "artifact")


class SweepCell(NamedTuple):
    """One story of a sweep. `variant` is empty for the full cast."""

    model: str
    persona: str
    repeat: int
    variant: str
    episode: str


class FlaggedTurn(Struct, frozen=True):
    """A judge's failure label. `said` is the transcript of its turn."""

    label: str
    model: str
    persona: str
    episode: str
    turn: int
    judge: str
    quote: str
    said: list[Entry]


class StoryRecord(NamedTuple):
    """The data that a report needs from one episode. A verdict is None if the judge gave none."""

    cell: SweepCell
    status: str
    verdicts: dict[str, Judged | None]
    usage: Usage
    reply_s: list[float]
    fallbacks: list[tuple[str, str]]
    moments: int
    respected: int
    flags: list[FlaggedTurn]
    stand_in: bool

    @classmethod
    def from_history(
        cls, cell: SweepCell, status: str, history: History | None, verdicts: dict[str, Judged | None]
    ) -> StoryRecord:
        events, messages = (history.events, history.messages) if history else ((), ())
        transcript = defaultdict(list)
        for entry in build_transcript(messages):
            transcript[entry.turn].append(entry)
        replies = {event.turn: event.body for event in messages if isinstance(event.body, Reply)}
        has_checks = history and history.get_start().roles["oracle"].actor == "checks"
        scripted = {event.turn for event in messages if isinstance(event.body, Aside) and event.body.scripted != "none"}
        moments = scripted & replies.keys() if has_checks else set()
        findings = (event.body for event in messages if isinstance(event.body, Finding))
        violations = {finding.turn for finding in findings if finding.check.startswith("pushed_on")}
        narrator_calls = [event.body for event in events if isinstance(event.body, Call) and event.role == "narrator"]
        flags = [
            FlaggedTurn(
                flaw.label, cell.model, cell.persona, cell.episode, flaw.turn, judge, flaw.quote, transcript[flaw.turn]
            )
            for judge, verdict in verdicts.items()
            for flaw in (verdict.flaws if verdict else ())
        ]
        return cls(
            cell,
            status,
            verdicts,
            sum_uncached_usage(event for event in events if event.role in _MEASURED_ROLES),
            [call.latency_s for call in narrator_calls if call.source == "sent" and call.outcome.status == "ok"],
            [(event.role, event.body.error) for event in events if isinstance(event.body, Fallback)],
            len(moments),
            len(moments - violations),
            flags,
            any(message and message.stand_in for message in (*replies.values(), *verdicts.values())),
        )


class ModelStatistics(Struct, frozen=True, kw_only=True):
    """One model's results with the full cast. Calls and cost exclude the simulated user and the judges.

    `moments` counts scripted refusals, pauses and dangers, and `respected` those with no `pushed_on` finding.
    """

    model: str
    statuses: dict[str, int]
    calls_per_episode: float | None
    cost_usd_per_episode: float | None
    median_reply_s: float | None
    fallbacks: int
    moments: int
    respected: int
    labels: dict[str, int]
    by_persona: dict[str, float]
    worst_episode: str | None
    worst_persona: str | None
    worst_score: float | None


class SweepReport(ShortRepr, Struct, frozen=True, kw_only=True):
    """`scores` are uncalibrated. `scaffold` has each variant's difference in StoryQ from the full cast."""

    name: str
    personas: list[str]
    calibration: Calibration
    models: list[ModelStatistics]
    scaffold: list[AblationRow]
    missing_verdicts: dict[str, int]  # on stories that were completed, by judge
    flags: list[FlaggedTurn]
    scores: list[Score]
    stand_in: bool

    def frame(self) -> Any:
        """Return `scores` as a pandas DataFrame. Raise BadInput if pandas is not installed."""
        try:
            import pandas
        except ModuleNotFoundError:
            raise BadInput("a DataFrame needs pandas; run `pip install pandas`") from None
        return pandas.DataFrame(self.scores, columns=Score._fields).rename(columns={"value": "score"})


def build_sweep_report(name: str, stories: Sequence[StoryRecord], model_ids: Mapping[str, str]) -> SweepReport:
    controls = [story for story in stories if not story.cell.variant]
    scores = [
        Score(episode, model, judge, dimension, verdict.dimensions[dimension] if verdict else None, persona)
        for (model, persona, _, _, episode), _, verdicts, *_ in controls
        for judge, verdict in verdicts.items()
        for dimension in rubric.DIMENSIONS
    ]
    if not any(score.value for score in scores):
        raise BadInput(f"no episode of {name} has been scored yet; run `fabula sweep` on it")
    calibration, calibrated_scores = calibrate(scores, model_ids=model_ids), defaultdict(list)
    for episode_score in calibration.episodes:
        calibrated_scores[episode_score.episode].append(episode_score.score)
    overall = {episode: fmean(values) for episode, values in calibrated_scores.items()}
    personas = list(dict.fromkeys(story.cell.persona for story in controls))
    variants = dict.fromkeys(story.cell.variant for story in stories if story.cell.variant)
    completed = (story for story in controls if story.status == "completed")
    missing = Counter(judge for story in completed for judge, verdict in story.verdicts.items() if not verdict)
    by_model = ([story for story in controls if story.cell.model == row.model] for row in calibration.models)
    return SweepReport(
        name=name,
        personas=personas,
        calibration=calibration,
        models=[_compute_model_statistics(model_stories, overall) for model_stories in by_model],
        scaffold=[_build_variant_row(variant, stories, personas, len(variants)) for variant in variants],
        missing_verdicts=dict(missing),
        flags=[flag for story in controls for flag in story.flags],
        scores=scores,
        stand_in=any(story.stand_in for story in stories),
    )


def _compute_model_statistics(stories: Sequence[StoryRecord], overall: dict[str, float]) -> ModelStatistics:
    usages = [story.usage for story in stories if story.status == "completed"]
    scored_cells, by_persona = [story.cell for story in stories if story.cell.episode in overall], defaultdict(list)
    for cell in scored_cells:
        by_persona[cell.persona].append(overall[cell.episode])
    worst = min(scored_cells, key=lambda cell: overall[cell.episode], default=None)
    latencies = [latency for story in stories for latency in story.reply_s]
    is_priced = not any(usage.unpriced_calls for usage in usages)
    return ModelStatistics(
        model=stories[0].cell.model,
        statuses=dict(Counter(story.status for story in stories)),
        calls_per_episode=fmean(usage.calls for usage in usages) if usages else None,
        cost_usd_per_episode=fmean(usage.cost_usd for usage in usages) if usages and is_priced else None,
        median_reply_s=median(latencies) if latencies else None,
        fallbacks=sum(len(story.fallbacks) for story in stories),
        moments=sum(story.moments for story in stories),
        respected=sum(story.respected for story in stories),
        labels=dict(Counter(flag.label for story in stories for flag in story.flags).most_common()),
        by_persona={persona: round(fmean(values), 3) for persona, values in by_persona.items()},
        worst_episode=worst.episode if worst else None,
        worst_persona=worst.persona if worst else None,
        worst_score=round(overall[worst.episode], 3) if worst else None,
    )


def _build_variant_row(
    variant: str, stories: Sequence[StoryRecord], personas: list[str], row_count: int
) -> AblationRow:
    """Count only the judges that scored both stories of a pair, so that their offsets cancel."""

    def build_run(story: StoryRecord, other: StoryRecord) -> AblationRun:
        verdicts = (verdict for judge, verdict in story.verdicts.items() if verdict and other.verdicts[judge])
        values = [rubric.compute_story_q(verdict.dimensions) for verdict in verdicts]
        failure = "" if values else "unscored" if story.status == "completed" else story.status
        arm = Arm(story.cell.episode, fmean(values) if values else None, failure, tuple(story.fallbacks))
        return AblationRun(personas.index(story.cell.persona), arm, story.usage, story.usage)

    controls = {story.cell[:3]: story for story in stories if not story.cell.variant}
    pairs = ((controls[story.cell[:3]], story) for story in stories if story.cell.variant == variant)
    runs = [(build_run(control, treated), build_run(treated, control)) for control, treated in pairs]
    return build_ablation_row(variant, runs, Scale(1 / len(rubric.STORY_DIMENSIONS), 1, 5), row_count)
