"""A small neural network over the visible features. It is fast enough to score every plan."""

from collections.abc import Sequence
from typing import Any

import torch

from fabula.policies.life.features import FEATURES, build_feature_matrix, find_action_rows, get_action
from fabula.policies.life.view import Action, View

_WIDTH = 64


class NetworkScorer:
    def __init__(self) -> None:
        layers = (torch.nn.Linear(len(FEATURES), _WIDTH), torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Linear(_WIDTH, 1))
        self.module = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])

    def encode_actions(self, view: View, actions: Sequence[Action]) -> Any:
        return torch.from_numpy(build_feature_matrix(view)[find_action_rows(view, actions)])

    def score_rows(self, rows: Sequence[Any]) -> Any:
        return self.module(torch.cat(list(rows))).squeeze(-1)

    def rank_actions(self, view: View, count: int) -> list[Action]:
        with torch.inference_mode():
            scores = self.module(torch.from_numpy(build_feature_matrix(view))).squeeze(-1)
        rows = scores.argsort(descending=True, stable=True)[: count + len(view.asked_topics)].tolist()
        actions = (get_action(view, row) for row in rows)
        return [action for action in actions if action.topic not in view.asked_topics][:count]
