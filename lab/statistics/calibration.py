"""Puts judges of different severity on one scale, and compares models on it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.lab.statistics import agreement
from fabula.lab.statistics.judge_fit import Floats, Indexes, JudgeFit, Mask, Observations, fit_judges
from fabula.lab.statistics.score_files import HUMAN, Score, SkippedLines
from fabula.policies.story import rubric

_MAX_FOLDS = 20
_GROUPS = {"story_q": rubric.STORY_DIMENSIONS, "ux": rubric.UX_DIMENSIONS}


class JudgeCalibration(Struct, frozen=True):
    """This judge scores an average episode `offset` above the common scale, with `scale` points per point.

    `agreement` is the correlation with the other judges. `same_family` lists the judged models of the judge's family.
    """

    judge: str
    offset: float
    scale: float
    agreement: float | None
    scores: int
    same_family: list[str]


class EpisodeScore(Struct, frozen=True):
    episode: str
    dimension: str
    score: float


class MeanEstimate(Struct, frozen=True):
    score: float | None
    low: float | None
    high: float | None


class ModelScore(MeanEstimate, frozen=True):
    """`score` is over the dimensions that all models share. `level_with` lists models at no significant gap."""

    model: str
    episodes: int
    unscored: int
    level_with: list[str]
    dimensions: dict[str, MeanEstimate]


class Calibration(ShortRepr, Struct, frozen=True, kw_only=True):
    """The `anchored` dimensions are on the human scale, and the others on that of the average judge.

    `alpha` and `alpha_without_offsets` are Krippendorff's alpha before and after removing each judge's offset.
    """

    judges: list[JudgeCalibration]
    models: list[ModelScore]
    episodes: list[EpisodeScore]
    unscored: list[str]
    anchored: list[str]
    clustered_by: str
    alpha: float | None
    alpha_without_offsets: float | None
    left_out: SkippedLines


class _Dimension(NamedTuple):
    """`reference` has the indexes of the judges that define the common scale."""

    data: Observations
    reference: Indexes
    fit: JudgeFit

    def rescale(self, quality: Floats, fit: JudgeFit | None = None) -> Floats:
        fit = fit or self.fit
        return np.asarray(fit.level[self.reference].mean() + fit.slope[self.reference].mean() * quality)

    def compute_episode_scores(self) -> Floats:
        scores = np.clip(self.rescale(self.fit.quality), 1, 5)
        if len(np.unique(self.data.judge)) == 1:  # with one judge, noise is indistinguishable from real differences
            scores[self.data.episode] = self.data.value
        return scores

    def refit_means_without(self, episodes: Indexes) -> Floats:
        data = self.data.select(~np.isin(self.data.episode, episodes))
        fit = fit_judges(data, self.fit._replace(level=self.fit.level.copy(), slope=self.fit.slope.copy()))
        absent = np.setdiff1d(self.reference, data.judge)  # a judge with no scores left keeps the full fit's values
        fit.level[absent], fit.slope[absent] = self.fit.level[absent], self.fit.slope[absent]
        return self.rescale(fit.mean, fit)


def calibrate(
    scores: Sequence[Score], left_out: SkippedLines | None = None, model_ids: Mapping[str, str] | None = None
) -> Calibration:
    """`model_ids` maps aliases to model ids, from which families are derived."""
    valid = [score for score in scores if score.value is not None]
    by_episode = {score.episode: score for score in sorted(scores, key=lambda score: (score.model, score.episode))}
    episodes = {episode: index for index, episode in enumerate(by_episode)}
    models, judges = sorted({score.model for score in scores}), sorted({score.judge for score in valid})
    model_by_episode = np.searchsorted(models, [score.model for score in by_episode.values()])
    dimensions: dict[str, _Dimension] = {}
    for name in rubric.DIMENSIONS:
        if rows := [score for score in valid if score.dimension == name]:
            _check_connected(name, rows)
            judge = np.searchsorted(judges, [row.judge for row in rows])
            columns = np.array([episodes[row.episode] for row in rows]), judge, np.array([row.value for row in rows])
            data = Observations(*columns, model_by_episode, len(judges), len(models))
            is_anchored = any(row.judge == HUMAN for row in rows)
            reference = np.array([judges.index(HUMAN)]) if is_anchored else np.unique(judge)
            dimensions[name] = _Dimension(data, reference, fit_judges(data))
    qualities = {name: dimension.compute_episode_scores() for name, dimension in dimensions.items()}
    is_scored = np.asarray(~np.isnan(np.stack(list(qualities.values()))).all(axis=0))
    has_personas, personas = all(score.persona for score in scores), [score.persona for score in by_episode.values()]
    folds = (np.unique(personas, return_inverse=True)[1] if has_personas else np.arange(len(episodes))) % _MAX_FOLDS
    units, raters, values, residuals = _pool_dimensions(list(dimensions.values()))
    return Calibration(
        judges=[
            JudgeCalibration(
                name,
                *_compute_offset_and_scale(index, list(dimensions.values())),
                agreement.compute_judge_correlation(index, units, raters, residuals),
                int((raters == index).sum()),
                _list_same_family(name, valid, model_ids or {}),
            )
            for index, name in enumerate(judges)
        ],
        models=_score_models(models, model_by_episode, is_scored, folds, dimensions),
        episodes=[
            EpisodeScore(episode, name, round(float(quality[index]), 4))
            for episode, index in episodes.items()
            for name, quality in qualities.items()
            if not np.isnan(quality[index])
        ],
        unscored=[episode for episode, index in episodes.items() if not is_scored[index]],
        anchored=[name for name in dimensions if [judges[index] for index in dimensions[name].reference] == [HUMAN]],
        clustered_by="persona" if has_personas else "episode",
        alpha=agreement.compute_krippendorff_alpha(units, values),
        alpha_without_offsets=agreement.compute_krippendorff_alpha(units, residuals),
        left_out=left_out or SkippedLines(),
    )


def _list_same_family(judge: str, scores: Sequence[Score], ids: Mapping[str, str]) -> list[str]:
    if judge == HUMAN or not (family := agreement.get_model_family(ids.get(judge, judge))):
        return []
    models = {score.model for score in scores if score.judge == judge}
    return sorted(model for model in models if agreement.get_model_family(ids.get(model, model)) == family)


def _check_connected(dimension: str, rows: Sequence[Score]) -> None:
    if len(groups := agreement.find_connected_groups({(row.model, row.judge) for row in rows})) > 1:
        sides = " and ".join(f"({', '.join(group)})" for group in groups[:4])
        raise BadInput(
            f"on {dimension}, the judges {sides} have scored no model in common, so judge severity cannot be separated "
            "from model quality; have them score some of the same episodes"
        )


def _pool_dimensions(dimensions: Sequence[_Dimension]) -> tuple[Indexes, Indexes, Floats, Floats]:
    """Return each score's unit, judge, offset from the dimension's mean, and offset from the judge's mean."""
    parts = []
    for index, (data, _, fit) in enumerate(dimensions):
        judge_means = fit.level + fit.slope * np.nanmean(fit.quality)
        centred = (data.value - data.value.mean(), data.value - judge_means[data.judge])
        parts.append((data.episode + index * len(data.model_by_episode), data.judge, *centred))
    units, judges, values, residuals = map(np.concatenate, zip(*parts, strict=True))
    return units, judges, values, residuals


def _compute_offset_and_scale(judge: int, dimensions: Sequence[_Dimension]) -> tuple[float, float]:
    offsets, slopes, common_slopes = [], [], []
    for dimension in dimensions:
        if judge in dimension.data.judge:
            fit, mean_quality = dimension.fit, np.asarray(np.nanmean(dimension.fit.quality))
            offsets.append(fit.level[judge] + fit.slope[judge] * mean_quality - dimension.rescale(mean_quality))
            slopes.append(fit.slope[judge])
            common_slopes.append(fit.slope[dimension.reference].mean())
    return round(float(np.mean(offsets)), 4), round(float(np.sum(slopes) / np.sum(common_slopes)), 4)


def _score_models(
    models: Sequence[str], model_by_episode: Indexes, is_scored: Mask, folds: Indexes, dimensions: dict[str, _Dimension]
) -> list[ModelScore]:
    """Intervals are a jackknife that refits without each fold, so they include the uncertainty about the judges."""
    masks = [model_by_episode == index for index in range(len(models))]
    fold_counts = [len(np.unique(folds[is_scored & mask])) for mask in masks]
    fold_episodes = [np.flatnonzero(folds == fold) for fold in np.unique(folds[is_scored])]
    # Row 0 of each table is the full fit, and each later row omits one fold.
    tables = {
        name: np.array([dimension.rescale(dimension.fit.mean), *map(dimension.refit_means_without, fold_episodes)])
        for name, dimension in dimensions.items()
    }
    shared = [table for table in tables.values() if not np.isnan(table[0, np.flatnonzero(fold_counts)]).any()]
    overall, results = np.mean(shared or list(tables.values()), axis=0), []
    for name, members in _GROUPS.items():
        if tables.keys() >= set(members):
            tables[name] = np.mean([tables[member] for member in members], axis=0)
    for index, (model, mask, fold_count) in enumerate(zip(models, masks, fold_counts, strict=True)):
        level_with = []
        for other in range(len(models)):
            gaps = overall[:, index] - overall[:, other]
            is_significant = abs(gaps[0]) > _compute_radius(gaps, min(fold_count, fold_counts[other]))
            if other != index and not np.isnan(gaps[0]) and not is_significant:
                level_with.append(models[other])
        mean = _estimate_mean(overall[:, index], fold_count)
        counts = int((is_scored & mask).sum()), int((~is_scored & mask).sum())
        by_dimension = {name: _estimate_mean(table[:, index], fold_count) for name, table in tables.items()}
        results.append(ModelScore(mean.score, mean.low, mean.high, model, *counts, level_with, by_dimension))
    return sorted(results, key=lambda result: -(result.score or 0))


def _compute_radius(estimates: Floats, fold_count: int) -> float:
    """Return the half-width of the 95% jackknife interval, or NaN if fewer than two folds have data."""
    if fold_count < 2:
        return np.nan
    refits = estimates[1:]
    return float(stdtrit(fold_count - 1, 0.975) * np.sqrt((len(refits) - 1) * refits.var()))


def _estimate_mean(estimates: Floats, fold_count: int) -> MeanEstimate:
    radius = _compute_radius(estimates, fold_count)
    values = np.clip(estimates[0] + np.array([0, -radius, radius]), 1, 5)
    return MeanEstimate(*(None if np.isnan(value) else round(float(value), 4) for value in values))
