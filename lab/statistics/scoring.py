"""Statistics on files of scores. They need no Redis and no model."""

import asyncio
from pathlib import Path

from fabula.lab.statistics.score_files import read_ratings, read_scores
lazy from fabula.lab.statistics import calibration, ranking
lazy from fabula.lab.statistics.calibration import Calibration
lazy from fabula.lab.statistics.ranking import Ranking


async def calibrate(path: str | Path) -> Calibration:
    """Put the judges in `path`, a CSV of `episode, model, judge, dimension, score`, on one scale.

    Return each judge's offset and each model's calibrated score. Raise BadInput if the file is invalid, or if some
    judges have scored no model in common with the others.
    """
    return await asyncio.to_thread(lambda: calibration.calibrate(*read_scores(Path(path))))


async def rank(path: str | Path, *, seed: int = 0) -> Ranking:
    """Return Plackett-Luce worths from `path`, a CSV of `rater, model, score`. `seed` is for resampling raters.

    Raise BadInput if the file is invalid, or if its comparisons do not connect all the models.
    """
    return await asyncio.to_thread(lambda: ranking.rank(*read_ratings(Path(path)), seed=abs(seed)))
