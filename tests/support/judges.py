"""Simulated sweeps whose true scores are known. The judges' means are those of the NARRA-Gym paper."""

import numpy as np

from fabula.lab.statistics.score_files import Score

JUDGES = {"harsh": (1.97, 0.7), "middling": (3.22, 1.0), "kind": (3.58, 0.9)}  # (mean, scale)
TRUE_GAPS = np.linspace(0.6, -0.6, 9)
MODELS = [f"m{number}" for number in range(len(TRUE_GAPS))]
_PERSONA_SD, _EPISODE_SD, _NOISE_SD = 0.25, 0.25, 0.4


def _sample_verdicts(rng, quality, dimensions):
    """Return integer scores from 1 to 5, by judge and dimension, for each entry of `quality`."""
    means, scales = np.array(list(JUDGES.values())).T[:, :, None]
    noise = rng.normal(0, _NOISE_SD, (*quality.shape, len(JUDGES), dimensions))
    return np.clip(np.round(means + scales * quality[..., None, None] + noise), 1, 5)


def draw_true_scores():
    """Return each model's expected score, averaged over judges and personas."""
    rng = np.random.default_rng(0)
    quality = TRUE_GAPS[:, None] + rng.normal(0, np.hypot(_PERSONA_SD, _EPISODE_SD), (len(MODELS), 50_000))
    return dict(zip(MODELS, _sample_verdicts(rng, quality, 1).mean(axis=(1, 2, 3)), strict=True))


def simulate_sweep(seed, missing=0.3, personas=8, dimensions=("coherence", "empathy", "surprise")):
    """Return a sweep's scores. Each verdict is missing, in all `dimensions`, with probability `missing`."""
    rng = np.random.default_rng(seed)
    quality = (
        TRUE_GAPS[:, None] + rng.normal(0, _PERSONA_SD, personas) + rng.normal(0, _EPISODE_SD, (len(MODELS), personas))
    )
    verdicts, is_missing = (
        _sample_verdicts(rng, quality, len(dimensions)),
        rng.random((*quality.shape, len(JUDGES))) < missing,
    )
    return [
        Score(
            f"{MODELS[m]}-p{p}",
            MODELS[m],
            list(JUDGES)[j],
            dimensions[d],
            None if is_missing[m, p, j] else value,
            f"p{p}",
        )
        for (m, p, j, d), value in np.ndenumerate(verdicts)
    ]


def compute_plain_means(scores):
    return {
        model: np.mean([score.value for score in scores if score.model == model and score.value]) for model in MODELS
    }
