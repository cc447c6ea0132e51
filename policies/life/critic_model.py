"""The Critic's learned model: predicts each factor's probability of being a cause from record and replay features."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy import special
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPClassifier

from fabula.policies.credit.conclusions import INSUFFICIENT_REPLAYS, add_estimates, build_finding
from fabula.policies.credit.finding import HUMAN_USER, NO_SIGNAL, NO_SINGLE_CAUSE, Finding
from fabula.policies.credit.replay_order import ShapleyResult
from fabula.policies.credit.shapley import Posterior
from fabula.policies.life.factors import AGENT_FACTORS, DRIFT, EXTERNAL_FACTORS, FACTORS, SHOCK

MATERIAL_EFFECT = 0.1  # in utility: a factor whose Shapley value is near this gets more replays
DEFAULT_MODEL_PATH = Path(__file__).with_name("critic.json")
Features = Mapping[str, float]
_NO_EVIDENCE_NOTE = "neither the replays nor the log single out a cause, and more replays would not"
_FACTOR_EVENTS = {DRIFT: "drift", SHOCK: "shock"}
_MIN_HARM = 0.05
_FAULT_THRESHOLD = 0.75  # a false accusation of the agent is assumed to cost three times as much as a missed fault
_MIN_CAUSE_PROBABILITY = 0.15
_MAX_Z_SCORE = 6
_GOOD_UTILITY = 0.5  # the typical utility of a plan that suits the user


class Network(Struct, frozen=True):
    """One hidden layer, and an output for each factor and for any agent fault. Each layer's last row is its bias."""

    scales: dict[str, tuple[float, float]]  # each feature's mean and standard deviation
    hidden: list[list[float]]
    output: list[list[float]]

    def predict(self, features: Features) -> tuple[dict[str, float], float]:
        """Return the probability of each factor, and of any agent fault. A missing feature defaults to its mean."""
        inputs = [(features.get(name, mean) - mean) / deviation for name, (mean, deviation) in self.scales.items()]
        activations = np.maximum(np.append(np.clip(inputs, -_MAX_Z_SCORE, _MAX_Z_SCORE), 1) @ self.hidden, 0)
        *probabilities, fault_probability = special.expit(np.append(activations, 1) @ self.output).tolist()
        return dict(zip(FACTORS, probabilities, strict=True)), fault_probability


class CriticModel(Struct, frozen=True):
    with_replay: Network
    without_replay: Network


@cache
def load_default_model() -> CriticModel:
    return msgspec.json.decode(DEFAULT_MODEL_PATH.read_bytes(), type=CriticModel)


def extract_replay_features(posterior: Posterior) -> dict[str, float]:
    values, best, actual = posterior.estimate_shapley_values(), posterior.utilities.max(), posterior.utilities[0]
    total_gain = posterior.estimate_effect(posterior.game.coalitions[-1]).mean
    features = {"best_replayed": float(best), "replayed_as_it_was": float(actual)}
    features |= {"gain_from_all": total_gain, "best_gain": float(best - actual)}
    for factor in AGENT_FACTORS:  # one that had no applicable intervention keeps the zeros
        features |= {f"{factor}.{name}": 0.0 for name in ("tried", "value", "material", "alone")}
        if value := values.get(factor):
            z_score = (value.mean - MATERIAL_EFFECT) / (value.standard_error + 0.02)
            features[f"{factor}.tried"] = 1.0
            features[f"{factor}.value"] = float(np.clip(value.mean, -0.1, 0.4))
            features[f"{factor}.material"] = float(special.ndtr(z_score))
            features[f"{factor}.alone"] = float(np.clip(posterior.estimate_effect((factor,)).mean, -0.1, 0.5))
    return features


def compute_shares(probabilities: Mapping[str, float], harms: Mapping[str, float]) -> dict[str, float]:
    """Return each factor's expected share of the regret. `harms` has the utility loss that each would explain."""
    weights = {name: probability * max(harms.get(name, 0), _MIN_HARM) for name, probability in probabilities.items()}
    return {name: weight / (sum(weights.values()) or 1) for name, weight in weights.items()}


def estimate_harms(posterior: Posterior) -> dict[str, float]:
    """Return the Shapley values, and for external factors the loss that no intervention recovers."""
    harms = {name: value.mean for name, value in posterior.estimate_shapley_values().items()}
    return harms | dict.fromkeys(EXTERNAL_FACTORS, _GOOD_UTILITY - float(posterior.utilities.max()))


def select_causes(probabilities: Mapping[str, float]) -> list[str]:
    """Return the factors with a probability of at least 0.5, or else the likeliest, unless it is improbable too."""
    plausible = (name for name, probability in probabilities.items() if probability >= _MIN_CAUSE_PROBABILITY)
    ranked = sorted(plausible, key=lambda name: -probabilities[name])
    return [name for name in ranked if probabilities[name] >= 0.5] or ranked[:1]


def fit_network(rows: Sequence[Features], causes: Sequence[set[str]]) -> Network:
    table = np.array([list(row.values()) for row in rows])
    means, deviations = table.mean(axis=0).round(4), np.maximum(table.std(axis=0), 0.01).round(4)
    labels = [[*(factor in names for factor in FACTORS), not names.isdisjoint(AGENT_FACTORS)] for names in causes]
    model = MLPClassifier((32,), alpha=0.7, learning_rate_init=0.003, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit((table - means) / deviations, labels)
    hidden, output = (np.vstack(layer).round(3).tolist() for layer in zip(model.coefs_, model.intercepts_, strict=True))
    scales = zip(means.tolist(), deviations.tolist(), strict=True)
    return Network(dict(zip(rows[0], scales, strict=True)), hidden, output)


def predict_finding(features: Features, replays: ShapleyResult | None, model: CriticModel) -> Finding:
    """`replays` is None if there was no world to replay."""
    if not replays:
        return _build_finding(*model.without_replay.predict(features), {})
    if not (posterior := replays.posterior):
        return INSUFFICIENT_REPLAYS
    prediction = model.with_replay.predict({**features, **extract_replay_features(posterior)})
    finding = add_estimates(_build_finding(*prediction, estimate_harms(posterior)), posterior)
    if NO_SIGNAL in features:
        return replace(finding, needs_human_review=True, note="the feedback does not say how it went; add a signal")
    unreported = [name for name, event in _FACTOR_EVENTS.items() if not features[f"feedback_tells_of_{event}"]]
    if HUMAN_USER in features and not set(unreported).isdisjoint(finding.causes):
        # A substitute user meets only the external events that the person reported, so no replay can show another.
        causes = [name for name in finding.causes if name not in unreported]
        finding = replace(finding, causes=causes, needs_human_review=True, note=_NO_EVIDENCE_NOTE)
    if (finding.causes or finding.needs_human_review) and features["utility"] >= _GOOD_UTILITY:
        return replace(finding, needs_human_review=True, note="the outcome as it was reported is good")
    if unconfirmed := [name for name in finding.causes if name in AGENT_FACTORS and finding.shapley.get(name, 0) <= 0]:
        note = f"the log points to {unconfirmed[0]}, but no replay bears that out"
        return replace(finding, needs_human_review=True, note=note)
    return replace(finding, note=_NO_EVIDENCE_NOTE) if finding.needs_human_review and replays.is_conclusive else finding


def _build_finding(probabilities: dict[str, float], fault_probability: float, harms: Mapping[str, float]) -> Finding:
    eligible = FACTORS if fault_probability >= _FAULT_THRESHOLD else EXTERNAL_FACTORS
    causes = select_causes({name: probabilities[name] for name in eligible})
    no_cause = 0 if causes else math.prod(1 - probability for probability in probabilities.values())
    shares = {name: (1 - no_cause) * share for name, share in compute_shares(probabilities, harms).items()}
    shares |= {NO_SINGLE_CAUSE: no_cause} if no_cause else {}
    return build_finding(probabilities, shares, causes, (*EXTERNAL_FACTORS, NO_SINGLE_CAUSE))
