import math

import numpy as np
import pytest
import torch

from lipkern import rates

RATES = [
    rates.Constant(),
    rates.Exponential(0.3),
    rates.Polynomial(0.5),
    rates.Polynomial(1),
    rates.Polynomial(2.5),
    rates.Logarithmic(0.2),
    rates.Hybrid(0.3, 4.5),
]


@pytest.mark.parametrize("rate", RATES, ids=repr)
def test_the_rate_is_the_derivative_of_its_integral(rate):
    t = torch.arange(1.0, 30.0, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(rate.integral(t).sum(), t)[0], rate(t))
    assert rate(t).sum() <= rate(1) + rate.integral(29) - rate.integral(1) + 1e-12
    assert rate(np.array([3, 4])).tolist() == pytest.approx([rate(3), rate(4)])


def test_where_the_integrals_start():
    starts = [rate.integral(1) for rate in RATES]
    assert starts == pytest.approx([1, 1 - math.exp(-0.3), 1, 1, 1, math.log(1.2), 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: rates.Exponential(-1),
        lambda: rates.Polynomial(math.nan),
        lambda: rates.Hybrid(1, -1),
        lambda: rates.Constant()(-1),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError, match="must be"):
        make()
