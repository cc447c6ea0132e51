"""Agreement between judges, model families, and connectivity of comparisons."""

import re
from collections.abc import Collection, Hashable

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from fabula.lab.statistics.judge_fit import Floats, Indexes

_FAMILIES = {"chatgpt": "gpt", "o": "gpt", "gemma": "gemini", "mixtral": "mistral", "qwq": "qwen", "chatglm": "glm"}
_FAMILIES |= dict.fromkeys(("opus", "sonnet", "haiku"), "claude")


def compute_krippendorff_alpha(units: Indexes, values: Floats) -> float | None:
    """Krippendorff's alpha for interval data. Units with one value do not count."""
    mask = np.bincount(units)[units] > 1
    units, values = units[mask], values[mask]
    if not len(values) or values.var() < 1e-12:
        return None
    counts = np.bincount(units)[units]
    within = (values - np.bincount(units, values)[units] / counts) ** 2 * counts / (counts - 1)
    return round(float(1 - within.mean() / values.var(ddof=1)), 4)


def compute_judge_correlation(judge: int, units: Indexes, judges: Indexes, values: Floats) -> float | None:
    other_counts = np.bincount(units)[units] - 1
    mask = (judges == judge) & (other_counts > 0)
    judge_values, other_means = values[mask], (np.bincount(units, values)[units] - values)[mask] / other_counts[mask]
    if len(judge_values) < 3 or min(judge_values.var(), other_means.var()) < 1e-12:
        return None
    return round(float(np.corrcoef(judge_values, other_means)[0, 1]), 4)


def get_model_family(model: str) -> str | None:
    """Return the family named by the first word of `model`. An alias without that word hides the family."""
    word = re.match(r"(?:meta-)?([a-z]*)", model.rpartition("/")[2].lower())
    family = _FAMILIES.get(word[1], word[1]) if word else ""
    return family if len(family) > 2 else None


def find_connected_groups(memberships: Collection[tuple[Hashable, str]]) -> list[list[str]]:
    """Return the connected components of the names in `memberships`, where a shared key links two names."""
    groups, first_member = DisjointSet(name for _, name in memberships), dict[Hashable, str]()
    for key, name in memberships:
        groups.merge(first_member.setdefault(key, name), name)
    return sorted(map(sorted, groups.subsets()))
