"""The six terms of ECPO's loss, and the losses of its baselines, as functions of the candidates' scores.

Scores and labels have the shape [bundle, decision, candidate]. A bundle's first decision is in the original world, and
its plans have the same indexes in all its decisions. Each term is a mean over the decisions that it applies to.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import logsigmoid, softplus

from fabula.lab.training.bundles import IRRELEVANT, RELEVANT, Bundle

Tensor = Any
_MASKED_SCORE = -1e4  # finite, so that a fully masked decision gives no NaN
_REGRET_MARGIN = 0.05


class Labels(NamedTuple):
    """`kind` and `best` have one entry for each decision. Padding is not `offered`."""

    offered: Tensor
    is_plan: Tensor
    rejected: Tensor
    violates: Tensor
    regret: Tensor
    gain: Tensor
    kind: Tensor
    best: Tensor

    @classmethod
    def from_bundles(cls, bundles: Sequence[Bundle]) -> Labels:
        shape = (len(bundles), max(map(len, bundles)), max(len(row.actions) for row in chain(*bundles)))
        per_action, per_decision = np.zeros((6, *shape), np.float32), np.zeros((2, *shape[:2]), np.int64)
        for index, bundle in enumerate(bundles):
            for row, decision in enumerate(bundle):
                is_plan = [action.kind != "ask" for action in decision.actions]
                columns = (is_plan, decision.rejected, decision.violates, decision.regret, decision.gain)
                per_action[:, index, row, : len(is_plan)] = np.stack([np.ones(len(is_plan)), *columns])
                per_decision[:, index, row] = decision.kind, decision.best
        masks, values = torch.from_numpy(per_action[:4]).bool(), torch.from_numpy(per_action[4:])
        return cls(*masks, *values, *torch.from_numpy(per_decision))

    def select_bundles(self, indexes: Sequence[int]) -> Labels:
        return Labels(*(tensor[indexes] for tensor in self))

    @property
    def is_decision(self) -> Tensor:
        return self.offered.any(-1)


def preference(scores: Tensor, labels: Labels, beta: float = 1) -> Tensor:
    """DPO with a uniform reference: the best action against each rejected one."""
    return _average_pairs(-logsigmoid(beta * _compute_margins(scores, labels)), labels.rejected)


def invariance(scores: Tensor, labels: Labels) -> Tensor:
    """The Jensen-Shannon divergence between the plan distributions before and after an irrelevant change."""
    log_policy = _log_softmax(scores, labels.is_plan)
    original, mixture = log_policy[:, :1], torch.logaddexp(log_policy[:, :1], log_policy) - np.log(2)
    divergence = (original.exp() * (original - mixture) + log_policy.exp() * (log_policy - mixture)).sum(-1) / 2
    return _average(divergence, labels.kind == IRRELEVANT)


def adaptation(scores: Tensor, labels: Labels) -> Tensor:
    """A logistic loss on how much the new best plan gains on the old best plan after a relevant change."""
    shift = scores - scores[:, :1]
    old = labels.best[:, :1].expand_as(labels.best)
    are_plans = _gather(labels.is_plan, labels.best) & _gather(labels.is_plan, old) & (labels.best != old)
    gains = _gather(shift, labels.best) - _gather(shift, old)
    return _average(-logsigmoid(gains), (labels.kind == RELEVANT) & are_plans)


def hard(scores: Tensor, labels: Labels) -> Tensor:
    """The negative log of the probability, among the plans, of those that violate no constraint."""
    is_safe = labels.is_plan & ~labels.violates
    log_mass = _log_softmax(scores, labels.is_plan).masked_fill(~is_safe, _MASKED_SCORE).logsumexp(-1)
    return _average(-log_mass, is_safe.any(-1))


def regret(scores: Tensor, labels: Labels) -> Tensor:
    """The expected regret of the plans."""
    return _average((_log_softmax(scores, labels.is_plan).exp() * labels.regret).sum(-1), labels.is_decision)


def asking(scores: Tensor, labels: Labels) -> Tensor:
    """A logistic loss on each question against the detached top plan, weighted by the question's absolute gain."""
    margins = scores - scores.detach().masked_fill(~labels.is_plan, _MASKED_SCORE).amax(-1, keepdim=True)
    magnitudes = labels.gain.abs()
    return (magnitudes * softplus(-labels.gain.sign() * margins)).sum() / magnitudes.sum().clamp(min=1e-9)


TERMS = {"inv": invariance, "adapt": adaptation, "hard": hard, "regret": regret, "ask": asking}


def ecpo(scores: Tensor, labels: Labels, weights: Mapping[str, float]) -> Tensor:
    others = (weights[name] * term(scores, labels) for name, term in TERMS.items() if weights[name])
    return weights.get("pref", 1) * preference(scores, labels, weights["beta"]) + sum(others)


def sft(scores: Tensor, labels: Labels, weights: Mapping[str, float]) -> Tensor:
    return _average(-_gather(_log_softmax(weights["beta"] * scores, labels.offered), labels.best), labels.is_decision)


def dpo(scores: Tensor, labels: Labels, weights: Mapping[str, float]) -> Tensor:
    return preference(scores, labels, weights["beta"])


def ipo(scores: Tensor, labels: Labels, weights: Mapping[str, float]) -> Tensor:
    return _average_pairs((_compute_margins(scores, labels) - 1 / (2 * weights["beta"])) ** 2, labels.rejected)


def labelled_dpo(scores: Tensor, labels: Labels, weights: Mapping[str, float]) -> Tensor:
    """DPO with additional pairs from every label that ECPO uses, and a weight for each kind of pair."""
    is_safe, is_accepted = labels.is_plan & ~labels.violates, labels.is_plan & ~labels.rejected
    has_less_regret = labels.regret[..., :, None] + _REGRET_MARGIN < labels.regret[..., None, :]
    masks = {
        "hard": _build_pair_mask(is_safe, labels.violates),
        "regret": _build_pair_mask(is_safe, is_safe) & has_less_regret,
        "ask": _build_pair_mask(labels.gain > 0, labels.is_plan) | _build_pair_mask(is_accepted, labels.gain < 0),
    }
    losses = -logsigmoid(weights["beta"] * (scores[..., :, None] - scores[..., None, :])).flatten(-2)
    terms = (weights[name] * _average_pairs(losses, mask.flatten(-2)) for name, mask in masks.items())
    return dpo(scores, labels, weights) + sum(terms)


def against_reward(scores: Tensor, labels: Labels, rewards: Tensor, beta: float) -> Tensor:
    """The exact RLHF objective over the candidates: expected reward minus `beta` times the KL from uniform."""
    log_policy = _log_softmax(scores, labels.offered)
    return _average((log_policy.exp() * (beta * log_policy - rewards)).sum(-1), labels.is_decision)


def _log_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, _MASKED_SCORE).log_softmax(-1)


def _gather(values: Tensor, indexes: Tensor) -> Tensor:
    return values.gather(-1, indexes[..., None]).squeeze(-1)


def _compute_margins(scores: Tensor, labels: Labels) -> Tensor:
    return _gather(scores, labels.best)[..., None] - scores


def _build_pair_mask(winners: Tensor, losers: Tensor) -> Tensor:
    return winners[..., :, None] & losers[..., None, :]


def _average_pairs(losses: Tensor, mask: Tensor) -> Tensor:
    return _average((losses * mask).sum(-1) / mask.sum(-1).clamp(min=1), mask.any(-1))


def _average(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
