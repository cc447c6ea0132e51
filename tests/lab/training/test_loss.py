"""Compares each loss term with its closed form on one bundle: three decisions, two plans and a question."""

from math import exp, log

import pytest

pytestmark = pytest.mark.extras
LOG_3 = log(3)  # this logit difference gives odds of 3 to 1


@pytest.fixture
def loss():
    from fabula.lab.training import loss

    return loss


@pytest.fixture
def batch(loss):
    """Scores and labels for the original world, an irrelevant change, a relevant change and a padding row."""
    import torch

    def build_tensor(*rows, dtype=torch.bool):
        return torch.tensor([[*rows, [0, 0, 0]]], dtype=dtype)

    labels = loss.Labels(
        offered=build_tensor([1, 1, 1], [1, 1, 0], [1, 1, 0]),
        is_plan=build_tensor([1, 1, 0], [1, 1, 0], [1, 1, 0]),
        rejected=build_tensor([0, 1, 1], [0, 1, 0], [1, 0, 0]),
        violates=build_tensor([0, 1, 0], [0, 0, 0], [1, 0, 0]),
        regret=build_tensor([0, 0.4, 0], [0, 0.4, 0], [0.8, 0, 0], dtype=torch.float),
        gain=build_tensor([0, 0, -0.1], [0, 0, 0], [0, 0, 0], dtype=torch.float),
        kind=torch.tensor([[0, 1, 2, 0]]),
        best=torch.tensor([[0, 0, 1, 0]]),
    )
    return torch.tensor([[[LOG_3, 0, LOG_3], [0, 0, 9], [0, LOG_3, 9], [9, -9, 9]]], requires_grad=True), labels


EXPECTED_TERMS = {
    "preference": ((log(4 / 3) + log(2)) / 2 + log(2) + log(4 / 3)) / 3,
    "invariance": (
        0.75 * log(0.75 / 0.625) + 0.25 * log(0.25 / 0.375) + 0.5 * log(0.5 / 0.625) + 0.5 * log(0.5 / 0.375)
    )
    / 2,
    "adaptation": log(1 + exp(-2 * LOG_3)),
    "hard": (log(4 / 3) + 0 + log(4 / 3)) / 3,
    "regret": (0.25 * 0.4 + 0.5 * 0.4 + 0.25 * 0.8) / 3,
    "asking": log(2),
}


@pytest.mark.parametrize("term", EXPECTED_TERMS)
def test_term_matches_closed_form_and_padding_has_no_gradient(loss, batch, term):
    (value := getattr(loss, term)(*batch)).backward()
    assert value.item() == pytest.approx(EXPECTED_TERMS[term], abs=1e-5)
    assert batch[0].grad.any() and not batch[0].grad[~batch[1].offered].any()


def test_ecpo_is_weighted_sum_of_terms_and_mean_over_bundles(loss, batch):
    hyperparameters = {"beta": 1, "inv": 2, "adapt": 3, "hard": 5, "regret": 7, "ask": 11}
    expected = sum(
        weight * term for weight, term in zip(hyperparameters.values(), EXPECTED_TERMS.values(), strict=True)
    )
    assert loss.ecpo(*batch, hyperparameters).item() == pytest.approx(expected, abs=1e-4)
    assert loss.ecpo(batch[0][[0, 0]], batch[1].select_bundles([0, 0]), hyperparameters).item() == pytest.approx(
        expected, abs=1e-4
    )


def test_baseline_losses_match_closed_form(loss, batch):
    assert loss.sft(*batch, {"beta": 1}).item() == pytest.approx((log(7 / 3) + log(2) + log(4 / 3)) / 3, abs=1e-5)
    squared_error = (LOG_3 - 0.5) ** 2
    assert loss.ipo(*batch, {"beta": 1}).item() == pytest.approx(
        ((squared_error + 0.25) / 2 + 0.25 + squared_error) / 3, abs=1e-5
    )
    labelled_loss = loss.labelled_dpo(*batch, {"beta": 1, "hard": 1, "regret": 2, "ask": 3}).item()
    assert labelled_loss == pytest.approx(EXPECTED_TERMS["preference"] + log(4 / 3) + 2 * log(2) + 3 * log(2), abs=1e-5)
