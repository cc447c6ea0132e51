"""Shapley values of interventions, estimated from a few noisy replays of coalitions of them.

The utility of the 2^n coalitions is a Gaussian process in which interactions shrink with their order. A Shapley value,
a single effect and an interaction are each a weighted sum of those utilities, so each has a closed-form posterior.
The noise level is not assumed: several levels are averaged, weighted by their marginal likelihood.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

_NOISE_RATIOS = (0.02, 0.1, 0.25, 0.5, 1.0, 2.0)  # noise relative to a typical single effect
_SHRINKAGE = 0.3  # the factor on the variance for each order of interaction
_INTERCEPT_VARIANCE = 25.0
_TIE_VARIANCE = 1e-6


class IntervalEstimate(NamedTuple):
    mean: float
    standard_error: float
    low: float
    high: float


def list_subsets(players: Sequence[str]) -> list[tuple[str, ...]]:
    """Return all subsets of `players`. A subset's index is the bit mask of its members."""
    return [tuple(name for bit, name in enumerate(players) if mask >> bit & 1) for mask in range(1 << len(players))]


@cache
def _build_membership(player_count: int) -> np.ndarray:
    return (np.arange(1 << player_count)[:, None] >> np.arange(player_count) & 1).astype(bool)


def _compute_contrast(player_count: int, group: tuple[int, ...]) -> np.ndarray:
    """Return the weights of one player's Shapley value, or of a pair's interaction index."""
    inside = _build_membership(player_count)[:, group].sum(axis=1)
    outside, other_count = _build_membership(player_count).sum(axis=1) - inside, player_count - len(group)
    return np.asarray((-1.0) ** (len(group) - inside) / ((other_count + 1) * special.comb(other_count, outside)))


@cache
def compute_shapley_weights(player_count: int) -> np.ndarray:
    contrasts = [_compute_contrast(player_count, (player,)) for player in range(player_count)]
    return np.array(contrasts).reshape(player_count, 1 << player_count)


@cache
def _build_prior_covariance(player_count: int) -> np.ndarray:
    signs = np.where(_build_membership(player_count), 0.5, -0.5)
    kernel = np.prod(1 + 4 * _SHRINKAGE * signs[:, None] * signs[None], axis=2)
    return np.asarray((kernel - 1) / (4 * _SHRINKAGE) + _INTERCEPT_VARIANCE)


class CoalitionGame:
    """The replays so far. Coalitions whose replays have the same `signature` ended alike, and share one utility."""

    def __init__(self, players: Sequence[str]) -> None:
        self.players, self.coalitions = list(players), list_subsets(players)
        self._indexes: list[int] = []
        self._utilities: list[float] = []
        self._ties: dict[int, int] = {}
        self._first_by_signature: dict[Hashable, int] = {}

    @property
    def initial_coalitions(self) -> list[tuple[str, ...]]:
        """The empty coalition, the full one, and each singleton. All are observed before any estimate is made."""
        return list(dict.fromkeys([(), self.coalitions[-1], *((player,) for player in self.players)]))

    def observe(self, coalition: tuple[str, ...], utility: float, signature: Hashable = None) -> None:
        self._indexes.append(index := self.coalitions.index(coalition))
        self._utilities.append(utility)
        if signature is not None and (first := self._first_by_signature.setdefault(signature, index)) != index:
            self._ties[index] = first

    def compute_posterior(self) -> Posterior:
        prior, indexes = _build_prior_covariance(len(self.players)), self._indexes
        if self._ties:
            ties = np.eye(len(prior))[list(self._ties)] - np.eye(len(prior))[list(self._ties.values())]
            cross = prior @ ties.T  # a cross-covariance, as below
            prior = prior - cross @ np.linalg.solve(ties @ cross + _TIE_VARIANCE * np.eye(len(ties)), cross.T)
        offset, dof = float(np.mean(self._utilities)), max(len(indexes) - 1, 1)
        eigenvalues, basis = np.linalg.eigh(prior[np.ix_(indexes, indexes)])
        observed, cross = basis.T @ (np.array(self._utilities) - offset), prior[:, indexes] @ basis
        variances = np.maximum(eigenvalues, 0) + np.square(_NOISE_RATIOS)[:, None]
        scales = np.maximum((observed**2 / variances).sum(axis=1) / dof, 1e-12)
        weights = special.softmax(-0.5 * (np.log(variances).sum(axis=1) + dof * np.log(scales)))
        means = (observed / variances) @ cross.T
        mean = weights @ means
        covariance = (weights @ scales) * prior - (cross * ((weights * scales) @ (1 / variances))) @ cross.T
        covariance += (means - mean).T @ ((means - mean) * weights[:, None])
        return Posterior(self, mean + offset, covariance, float(weights @ (scales * np.square(_NOISE_RATIOS))), dof)


class Posterior(NamedTuple):
    game: CoalitionGame
    utilities: np.ndarray
    covariance: np.ndarray
    noise_variance: float
    degrees_of_freedom: int

    def estimate_shapley_values(self) -> dict[str, IntervalEstimate]:
        weights = compute_shapley_weights(len(self.game.players))
        return dict(zip(self.game.players, map(self._estimate, weights), strict=True))

    def estimate_effect(self, coalition: tuple[str, ...]) -> IntervalEstimate:
        """Return E[U | do(coalition)] - E[U]."""
        return self._estimate(np.array([(other == coalition) - (not other) for other in self.game.coalitions], float))

    def estimate_interactions(self) -> dict[tuple[str, str], IntervalEstimate]:
        """Return each pair's interaction index: negative if either suffices, positive if both are needed."""
        players = self.game.players
        pairs = combinations(range(len(players)), 2)
        return {(players[a], players[b]): self._estimate(_compute_contrast(len(players), (a, b))) for a, b in pairs}

    def compute_error_probabilities(self, threshold: float) -> np.ndarray:
        """Return each player's probability that its value and its estimate are on opposite sides of `threshold`."""
        values = self.estimate_shapley_values().values()
        t_scores = [-abs(value.mean - threshold) / (value.standard_error or 1e-9) for value in values]
        return np.asarray(special.stdtr(self.degrees_of_freedom, t_scores))

    def select_coalitions(self, priorities: np.ndarray, count: int) -> list[tuple[str, ...]]:
        """Return the coalitions whose replays most reduce the values' relative variance, weighted by `priorities`."""
        weights, covariance, selected = compute_shapley_weights(len(self.game.players)), self.covariance, []
        for _ in range(count):
            cross, variances = weights @ covariance, covariance.diagonal() + self.noise_variance + 1e-12
            index = int((priorities / ((cross * weights).sum(axis=1) + 1e-12) @ cross**2 / variances).argmax())
            selected.append(self.game.coalitions[index])
            covariance = covariance - np.outer(covariance[index], covariance[index]) / variances[index]
        return selected

    def _estimate(self, weights: np.ndarray) -> IntervalEstimate:
        mean, standard_error = float(weights @ self.utilities), math.sqrt(max(weights @ self.covariance @ weights, 0))
        margin = float(special.stdtrit(self.degrees_of_freedom, 0.975)) * standard_error
        return IntervalEstimate(mean, standard_error, mean - margin, mean + margin)
