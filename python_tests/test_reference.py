"""The reference against torch.func, which shares nothing with it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jacrev, vmap

from lipkern import reference
from python_tests.cases import Net, assert_accurate


@pytest.fixture
def model():
    return Net(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)).double()


def test_gradient_norms(model):
    x, y = torch.randn(2, 5, 4, dtype=torch.float64)
    loss = lambda p, x, y: F.mse_loss(functional_call(model, p, x), y)  # noqa: E731
    gradients = vmap(grad(loss), (None, 0, 0))(dict(model.named_parameters()), x, y)
    for name, norms in reference.parameter_grad_norms(model, x, y, F.mse_loss).items():
        assert_accurate(norms, gradients[name].flatten(1).norm(dim=1))
    whole = torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1)
    assert_accurate(reference.grad_norms(model, x, y, F.mse_loss), whole.norm(dim=1))


def test_kernel_forms(model):
    x = torch.randn(5, 4, dtype=torch.float64)
    parts = jacrev(lambda p: functional_call(model, p, x))(dict(model.named_parameters()))
    rows = torch.cat([part.reshape(20, -1) for part in parts.values()], 1)
    matrix = rows[:8] @ rows.T
    full = matrix.view(2, 4, 5, 4).transpose(1, 2)
    each = full.diagonal(0, 2, 3)
    for form, expected in {"matrix": matrix, "full": full, "per_output": each, "trace": each.sum(2)}.items():
        assert_accurate(reference.empirical_ntk(model, x[:2], x, form=form), expected)


def test_jacobian_norms(model):
    x = torch.randn(5, 4, dtype=torch.float64)
    jacobians = vmap(jacrev(model))(x)
    expected = {
        1: jacobians.abs().sum(1),
        2: torch.linalg.svdvals(jacobians),
        math.inf: jacobians.abs().sum(2),
    }
    for p, candidates in expected.items():
        assert_accurate(reference.jacobian_norms(model, x, p=p), candidates.amax(1))
