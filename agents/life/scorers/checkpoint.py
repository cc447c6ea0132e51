"""Saves and loads a trained policy as one safetensors file."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import safetensors
import safetensors.torch
import torch
from msgspec import Struct

from fabula.agents.life.scorers.network import NetworkScorer
from fabula.bus.errors import BadInput
from fabula.bus.files import write_atomically
from fabula.policies.life.features import FEATURES
from fabula.policies.life.view import Action, View
lazy from fabula.agents.life.scorers.language import LanguageScorer

FORMAT = 1
NETWORK = "network"
_RERANK_COUNT = 8


class Scorer(Protocol):
    """It receives only views and actions, so it cannot see hidden state or verdicts."""

    module: Any

    def encode_actions(self, view: View, actions: Sequence[Action]) -> Any: ...

    def score_rows(self, rows: Sequence[Any]) -> Any:
        """Return the scores of all actions in the encoded `rows`, concatenated."""

    def rank_actions(self, view: View, count: int) -> list[Action]: ...


class CheckpointMetadata(Struct, frozen=True):
    scorer: str
    method: str
    run: str  # a digest of the training configuration, which must match for training to resume
    step: int
    knobs: dict[str, float]
    reranks: bool = False
    features: tuple[str, ...] = FEATURES
    format: int = FORMAT


class TrainedScorers(NamedTuple):
    policy: Scorer
    reranker: Scorer | None = None  # selects among the policy's top actions

    def decide(self, view: View) -> Action:
        if not self.reranker:
            return self.policy.rank_actions(view, 1)[0]
        actions = self.policy.rank_actions(view, _RERANK_COUNT)
        with torch.inference_mode():
            return actions[int(self.reranker.score_rows([self.reranker.encode_actions(view, actions)]).argmax())]


def create_scorer(name: str) -> Scorer:
    if name == NETWORK:
        return NetworkScorer()
    if not name.startswith("local/"):
        raise BadInput(f"unknown scorer {name!r}; give {NETWORK}, or local/ and a Hugging Face name or directory")
    return LanguageScorer(name.removeprefix("local/"))


def get_trainable_weights(scorer: Scorer, prefix: str) -> dict[str, Any]:
    """For a language model, these are the adapter's weights alone."""
    return {f"{prefix}.{name}": tensor for name, tensor in scorer.module.named_parameters() if tensor.requires_grad}


def save_checkpoint(path: Path, metadata: CheckpointMetadata, tensors: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as file:  # the previous checkpoint survives an interrupted write
        file.write(safetensors.torch.save(cpu_tensors, {"fabula": msgspec.json.encode(metadata).decode()}))


def read_checkpoint(path: Path) -> tuple[CheckpointMetadata, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = msgspec.json.decode((file.metadata() or {})["fabula"], type=CheckpointMetadata)
        tensors = safetensors.torch.load_file(path)
    except (OSError, KeyError, msgspec.DecodeError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} is no checkpoint of `fabula life train` ({error})") from None
    if metadata.format > FORMAT or metadata.features != FEATURES:
        raise BadInput(f"{path} does not fit this Fabula's scorer, whose format or features differ; train it again")
    return metadata, tensors


def restore_weights(scorer: Scorer, prefix: str, tensors: Mapping[str, Any], path: Path) -> None:
    weights = get_trainable_weights(scorer, prefix)
    stored_shapes = {name: tensor.shape for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}
    if {name: weight.shape for name, weight in weights.items()} != stored_shapes:
        raise BadInput(f"{path} does not fit its scorer: the weights have other names or shapes; train it again")
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(tensors[name])


@lru_cache(maxsize=4)
def load_scorers(path: Path, digest: str) -> TrainedScorers:
    """The file's `digest` is part of the cache key, so that a changed file is read again."""
    metadata, tensors = read_checkpoint(path)
    scorers = {prefix: create_scorer(metadata.scorer) for prefix in ("policy", "reward")[: 1 + metadata.reranks]}
    for prefix, scorer in scorers.items():
        restore_weights(scorer, prefix, tensors, path)
    return TrainedScorers(*scorers.values())
