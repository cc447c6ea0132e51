"""Bisection, which avoids the import time of `scipy.optimize`."""

from collections.abc import Callable

_ITERATION_COUNT = 44


def find_boundary(is_inside: Callable[[float], bool], *, inside: float, outside: float) -> float:
    """Return the point between `inside` and `outside` at which `is_inside` changes, or `outside` if it never does."""
    for _ in range(_ITERATION_COUNT):
        middle = (inside + outside) / 2
        if is_inside(middle):
            inside = middle
        else:
            outside = middle
    return outside
