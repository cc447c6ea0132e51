"""One training run, which resumes from its checkpoint if that exists."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from fabula.agents.life.scorers import checkpoint
from fabula.agents.life.scorers.checkpoint import CheckpointMetadata, Scorer, TrainedScorers
from fabula.bus.errors import FabulaError
from fabula.lab.training import loss
from fabula.lab.training.bundles import Bundle
from fabula.lab.training.methods import Method

_CHECKPOINTS_PER_RUN = 10
_MAX_GRADIENT_NORM = 5.0
_KL_WEIGHT = 3.0  # with much less, the policy collapses onto its initial preference and stops learning


class TrainingData(NamedTuple):
    """`rows` has each bundle's decisions, encoded for the scorer."""

    rows: list[list[Any]]
    labels: loss.Labels

    @classmethod
    def from_bundles(cls, bundles: Sequence[Bundle], scorer: Scorer) -> TrainingData:
        rows = [[scorer.encode_actions(decision.view, decision.actions) for decision in bundle] for bundle in bundles]
        return cls(rows, loss.Labels.from_bundles(bundles))


class TrainingRun(NamedTuple):
    """`metadata.step` is the number of steps to take. `start` is a checkpoint with the policy's initial weights."""

    metadata: CheckpointMetadata
    method: Method
    seed: int
    batch_size: int
    path: Path | None = None
    start: Path | None = None


def train_policy(run: TrainingRun, data: TrainingData, on_step: Callable[[], None]) -> TrainedScorers:
    torch.manual_seed(run.seed)
    metadata, step_count, scorers, weights = run.metadata, run.metadata.step, dict[str, Scorer](), dict[str, Any]()
    for prefix in ("policy", "reward") if run.method.reward else ("policy",):
        scorers[prefix] = checkpoint.create_scorer(metadata.scorer)
        weights |= checkpoint.get_trainable_weights(scorers[prefix], prefix)
    optimizer, first_step = torch.optim.Adam(weights.values(), metadata.knobs["rate"]), 0
    if run.path and run.path.exists():
        first_step = _restore_checkpoint(run.path, scorers, weights, optimizer)
    elif run.start:
        checkpoint.restore_weights(scorers["policy"], "policy", checkpoint.read_checkpoint(run.start)[1], run.start)
    for step in range(step_count):
        if step >= first_step:
            optimizer.zero_grad()
            value = _compute_loss(run, scorers, data, step)
            value.backward()
            if not (value + torch.nn.utils.clip_grad_norm_(weights.values(), _MAX_GRADIENT_NORM).cpu()).isfinite():
                is_saved = run.path and run.path.exists()
                note = f"{run.path} keeps the last good checkpoint" if is_saved else "no checkpoint was due yet"
                raise FabulaError(
                    f"{metadata.method}: the loss is not finite at step {step + 1}, so training stopped; {note}"
                )
            optimizer.param_groups[0]["lr"] = metadata.knobs["rate"] * min(1, 2 * (1 - step / step_count))
            optimizer.step()
            is_due = (step_count - step - 1) % max(step_count // _CHECKPOINTS_PER_RUN, 1) == 0
            if run.path and is_due and all(weight.isfinite().all() for weight in weights.values()):
                states = {name: optimizer.state[weight] for name, weight in weights.items()}
                tensors = {f"{key}.{name}": tensor for name, state in states.items() for key, tensor in state.items()}
                checkpoint.save_checkpoint(run.path, replace(metadata, step=step + 1), weights | tensors)
        on_step()
    return TrainedScorers(scorers["policy"], scorers["reward"] if metadata.reranks else None)


def _restore_checkpoint(path: Path, scorers: dict[str, Scorer], weights: dict[str, Any], optimizer: Any) -> int:
    stored, tensors = checkpoint.read_checkpoint(path)
    for prefix, scorer in scorers.items():
        checkpoint.restore_weights(scorer, prefix, tensors, path)
    keys = ("step", "exp_avg", "exp_avg_sq")
    state = {
        index: {key: tensors[f"{key}.{name}"] for key in keys}
        for index, name in enumerate(weights)
        if f"step.{name}" in tensors
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return stored.step


def _compute_loss(run: TrainingRun, scorers: dict[str, Scorer], data: TrainingData, step: int) -> Any:
    batch = Random(f"{run.seed} {step}").sample(range(len(data.rows)), min(run.batch_size, len(data.rows)))
    labels, rows = data.labels.select_bundles(batch), [row for index in batch for row in data.rows[index]]

    def score(prefix: str) -> Any:
        return torch.zeros(labels.offered.shape).masked_scatter(labels.offered, scorers[prefix].score_rows(rows))

    if run.method.reward and step < run.metadata.step // 2:
        return loss.preference(score("reward"), labels)
    if run.method.reward == "optimised":
        beta = _KL_WEIGHT * run.metadata.knobs["beta"]
        return loss.against_reward(score("policy"), labels, score("reward").detach(), beta)
    return getattr(loss, run.method.loss)(score("policy"), labels, run.metadata.knobs)
