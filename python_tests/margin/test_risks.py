import numpy as np
import pytest
import torch
from torch import nn

from lipkern.margin import bayes_risk, excess_risk, margin_profile, teacher_data, tent_teacher


def test_risks_match_the_error_rates_on_drawn_labels():
    x, y, eta = teacher_data(tent_teacher, 400_000, 2)
    scores = x[:, 0] - 0.3
    best, ours = ((values.sign() != y).double().mean().item() for values in (eta, scores))
    assert bayes_risk(eta) == pytest.approx(best, abs=0.003)
    assert excess_risk(scores[:, None], eta.numpy()) == pytest.approx(ours - best, abs=0.003)
    assert 0.1 < excess_risk(scores, eta) <= (scores - eta).square().mean().sqrt()


def test_a_zero_score_counts_as_positive():
    assert (excess_risk([0], [0.5]), excess_risk([0], [-0.5])) == (0, 0.5)


def test_a_hard_margin_rejects_inputs_and_keeps_the_labels_mean():
    state = torch.get_rng_state()
    x, y, eta = teacher_data(tent_teacher, 100_000, 2, margin=0.3, seed=1)
    assert x.shape == (100_000, 2) and 0 <= x.min() < x.max() <= 1
    assert torch.equal(eta, tent_teacher(x)) and 0.3 < eta.abs().min() < 0.301
    for side in (eta > 0, eta < 0):
        assert y[side].mean().item() == pytest.approx(eta[side].mean().item(), abs=0.012)
    assert torch.equal(y, teacher_data(tent_teacher, 100_000, 2, margin=0.3, seed=1).y)
    assert not torch.equal(y, teacher_data(tent_teacher, 100_000, 2, margin=0.3, seed=2).y)
    assert torch.equal(state, torch.get_rng_state())


def test_a_module_teaches_in_its_dtype_and_is_left_alone():
    teacher = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1), nn.Tanh()).double()
    x, _, eta = teacher_data(teacher, 10, 3)
    assert teacher.training and teacher[1].num_batches_tracked == 0 and not eta.requires_grad
    torch.testing.assert_close(eta, teacher.eval()(x)[:, 0])


@pytest.mark.parametrize("exponent", [0.5, 1, 3])
def test_the_profile_recovers_a_power_law(exponent):
    values = torch.rand(100_000, dtype=torch.float64) ** (1 / exponent) * torch.randn(100_000).sign()
    profile = margin_profile(values)
    assert profile.exponent == pytest.approx(exponent, rel=0.04)
    torch.testing.assert_close(profile.mass, profile.thresholds**exponent, rtol=0, atol=0.006)


def test_the_profile_tells_the_conditions_apart():
    low, hard = (margin_profile(teacher_data(tent_teacher, 20_000, 2, margin=m).eta) for m in (None, 0.3))
    assert low.exponent == pytest.approx(1, abs=0.1) and low.margin < 0.001
    assert hard.exponent > 10 and hard.mass[30] == 0 < hard.mass[31]
    assert (margin_profile([0, 1]).exponent, margin_profile([-1, 1]).exponent) == (0, np.inf)


def test_the_mass_of_small_scores_bounds_a_change_of_risk():
    _, _, eta = teacher_data(tent_teacher, 5000, 2)
    scores = eta + 0.3
    change = excess_risk(scores + 0.05, eta) - excess_risk(scores, eta)
    assert 0 < change <= margin_profile(scores, 0.05).mass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bayes_risk([1.5]), ValueError, r"eta must lie in \[-1, 1\]"),
        (lambda: bayes_risk([]), ValueError, "eta must have shape"),
        (lambda: excess_risk([np.nan], [1]), ValueError, "scores must be finite"),
        (lambda: excess_risk([1], [1, 1]), ValueError, "length of eta"),
        (lambda: margin_profile([1, 1], [-1]), ValueError, "thresholds"),
        (lambda: teacher_data(tent_teacher, 5, 3), ValueError, r"\[N, 2\]"),
        (lambda: teacher_data(tent_teacher, 5, 2, margin=0.95), ValueError, "too wide"),
        (lambda: teacher_data(tent_teacher, 5, 2, margin=1), ValueError, "margin must"),
        (lambda: teacher_data(lambda x: 3 * x, 5, 1), ValueError, "teacher's output must lie"),
        (lambda: teacher_data(lambda x: x[0], 5, 1), ValueError, "a value for each"),
        (lambda: teacher_data(None, 5, 1), TypeError, "teacher must be callable"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
