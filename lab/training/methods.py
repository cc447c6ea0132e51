"""The trainable methods: each one's data, loss and tuned hyperparameters."""

import math
from random import Random
from typing import Literal, NamedTuple

Hyperparameters = dict[str, float]
_DEFAULT_TERM_WEIGHT = 0.2
_TERMS = ("inv", "adapt", "hard", "regret", "ask")


class Method(NamedTuple):
    """With `reward`, the first half of the steps fits a reward by DPO's loss, to train or rerank the policy with."""

    loss: str
    changes: Literal["informative", "random", "none"] = "informative"
    by_oracle: bool = True
    reward: Literal["", "optimised", "reranks"] = ""
    ablated_term: str = ""


_MAIN_METHODS = {
    "ecpo": Method("ecpo"),
    "counterfactual_dpo": Method("dpo"),
    "labelled_dpo": Method("labelled_dpo"),
    "counterfactual_sft": Method("sft"),
    "sft": Method("sft", "none"),
    "dpo": Method("dpo", "none"),
    "ipo": Method("ipo", "none"),
    "rlaif": Method("", "none", reward="optimised"),
    "reward_reranker": Method("sft", "none", reward="reranks"),
}
_ABLATIONS = {f"ecpo_no_{term}": Method("ecpo", ablated_term=term) for term in ("pref", *_TERMS)} | {
    "ecpo_no_oracle": Method("ecpo", by_oracle=False),
    "ecpo_no_counterfactuals": Method("ecpo", "none"),
    "ecpo_random_changes": Method("ecpo", "random"),
}
METHODS = _MAIN_METHODS | _ABLATIONS
COMPARED_METHODS = ("ecpo", "counterfactual_dpo")
METHOD_GROUPS = {"main": list(_MAIN_METHODS), "ablations": ["ecpo", *_ABLATIONS]}


def sample_hyperparameters(method: Method, trials: int, default_rate: float) -> list[Hyperparameters]:
    """Return the defaults, then random values within a factor of five of them. Every method gets the same draws."""
    terms = {"ecpo": _TERMS, "labelled_dpo": _TERMS[2:]}.get(method.loss, ())
    defaults, candidates = {"rate": default_rate, "beta": 1.0} | dict.fromkeys(terms, _DEFAULT_TERM_WEIGHT), []
    for trial in range(trials):
        scales = {name: math.exp(Random(f"{trial} {name}").uniform(-1.6, 1.6)) if trial else 1.0 for name in defaults}
        values = {name: float(f"{scale * defaults[name]:.3g}") for name, scale in scales.items()}
        candidates.append(values | ({method.ablated_term: 0.0} if method.ablated_term else {}))
    return candidates
