import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize
from torch import nn

import lipkern
from lipkern import rates, theory

PLAN = {"samples": 20, "epochs": 30}
GAP = {"samples": 100, "input_dim": 1, "diameter": 1, "delta": 0.1}


def problem(widths=(1, 6, 6, 1), activation=nn.Tanh):
    x = torch.rand(20, widths[0], dtype=torch.float64)
    return theory.gaussian_mlp(widths, activation).double(), x, theory.forrester(x[:, :1])


def norms(model):
    return [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in model[::2]]


def hessian_eigenvalues(model, x, y):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def risk(flat):
        parts = flat.split([p.numel() for p in trained.values()])
        values = {name: part.view(p.shape) for (name, p), part in zip(trained.items(), parts)}
        return F.mse_loss(torch.func.functional_call(model, values, x), y)

    flat = nn.utils.parameters_to_vector(trained.values())
    return torch.linalg.eigvalsh(torch.autograd.functional.hessian(risk, flat))


def test_forrester_has_its_known_minimum():
    x = np.linspace(0, 1, 100001)
    values = theory.forrester(x)
    assert (x[values.argmin()], values.min().item()) == pytest.approx((0.75725, -6.02074), abs=1e-5)


def test_franke_has_its_known_peaks_and_dip():
    axis = torch.linspace(0, 1, 201, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    values = theory.franke(grid)
    assert values.shape == (len(grid), 1)
    assert values.max().item() == pytest.approx(1.22, abs=1e-3)
    assert grid[values.argmax()].tolist() == pytest.approx([0.206, 0.208], abs=0.005)
    assert grid[values.argmin()].tolist() == pytest.approx([0.456, 0.784], abs=0.005)
    assert theory.franke(np.array([0.5, 0.5])).item() == pytest.approx(0.32576, abs=1e-5)


def test_gaussian_mlp_has_the_stated_variance_and_its_own_generator():
    before = torch.get_rng_state()
    model = theory.gaussian_mlp([400, 100, 300], seed=1)
    assert torch.equal(before, torch.get_rng_state())
    assert [layer.weight.var().item() for layer in model[::2]] == pytest.approx([1 / 400, 1 / 100], rel=0.03)
    assert not any(layer.bias.any() for layer in model[::2])
    assert torch.equal(model[0].weight, theory.gaussian_mlp([400, 100, 300], seed=1)[0].weight)
    assert not torch.equal(model[0].weight, theory.gaussian_mlp([400, 100, 300], seed=2)[0].weight)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rate", [rates.Exponential(0.1), rates.Hybrid(0.2, 5), lambda t: t % 2])
def test_bounds_foretell_the_certificate_and_hold(rate, frozen):
    model, x, y = problem(activation=nn.Sigmoid)
    model[2].requires_grad_(not frozen)
    bounds = theory.bounds_before_training(model, rate, scale=3, **PLAN)
    history = lipkern.fit(model, x, y, epochs=30, lr=1, rate=rate, scale=3)
    assert history.certificate[0, -1].item() == pytest.approx(bounds.lipschitz, rel=1e-8)
    assert all(norm <= bound for norm, bound in zip(norms(model), bounds.weights))
    assert max(p.abs().max() for p in model.parameters()) <= bounds.parameter


def test_bounds_are_met_when_every_sample_pulls_one_way():
    model, x, rate = nn.Linear(1, 1).double(), torch.ones(20, 1), rates.Polynomial(1.5)
    nn.init.constant_(model.weight, 1), nn.init.constant_(model.bias, 2)
    bounds = theory.bounds_before_training(model, rate, scale=3, **PLAN)
    lipkern.fit(model, x, 100 * x, epochs=30, lr=1, rate=rate, scale=3)
    assert (model.weight.item(), model.bias.item()) == pytest.approx((bounds.lipschitz, bounds.parameter))


@pytest.mark.parametrize("rate", [rates.Exponential(0.03), rates.Polynomial(1.5), rates.Hybrid(0.1, 20)])
def test_the_bound_for_all_time_is_just_above_a_long_run(rate):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight)
    forever = theory.bounds_before_training(model, rate, scale=1, samples=2, epochs=math.inf).lipschitz
    assert 1 <= forever / rate(np.arange(1, 10**5)).sum() < 1.2


@pytest.mark.parametrize("widths", [[1, 1], [1, 30, 1], [40, 10, 40, 1]])
def test_the_bound_before_initialising_fails_rarely_enough(widths):
    bounds = theory.bounds_before_training(widths, rates.Constant(), scale=1, samples=1, epochs=0, delta=0.1)
    drawn = np.array([norms(theory.gaussian_mlp(widths, seed=seed)) for seed in range(200)])
    assert (drawn > bounds.weights).any(1).mean() <= 0.1
    assert (drawn.max(0) > 0.5 * np.array(bounds.weights)).all()


@pytest.mark.parametrize("eta", [1, 3, 6, 12])
def test_one_weight_has_the_gaussian_tail_only_with_the_root_of_two(eta):
    delta = math.exp(-(eta**2))
    bounds = theory.bounds_before_training(
        [1, 1], rates.Constant(), scale=1, samples=1, epochs=0, delta=delta
    )
    assert math.erfc(bounds.lipschitz / 2**0.5) <= delta
    assert (math.erfc((2 + eta) / 2**0.5) > delta) == (eta >= 6)


def test_the_slope_counts_once_for_each_hidden_layer():
    options = {"scale": 1, "delta": 0.1, **PLAN}
    steep, plain = (
        theory.bounds_before_training([1, 4, 4, 1], rates.Constant(), slope=slope, **options).lipschitz
        for slope in (3, None)
    )
    assert steep == pytest.approx(9 * plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_training_at_the_scale_for_a_target_ends_just_under_it(dtype):
    (model, x, y), rate = problem(), rates.Exponential(0.03)
    scale = theory.scale_for_target(model.to(dtype), rate, target=40, **PLAN)
    certificate = lipkern.fit(model, x, y, epochs=30, lr=0.1, rate=rate, scale=scale).certificate
    assert 39.99 < certificate[0, -1] <= 40


def mean_distance_bound(**options):
    return theory.generalisation_bound(0, diameter=1, delta=1 - 1e-15, **options)


@pytest.mark.parametrize("input_dim", [1, 2])
def test_the_distance_term_exceeds_optimal_transport_by_a_small_factor(input_dim):
    side = 27 if input_dim == 1 else 9
    grid = torch.cartesian_prod(*[(torch.arange(side) + 0.5) / side] * (input_dim + 1))
    costs = torch.cdist(grid[torch.randint(len(grid), (len(grid),))], grid).numpy()
    distance = costs[optimize.linear_sum_assignment(costs)].mean()
    assert distance < mean_distance_bound(samples=len(grid), input_dim=input_dim) < 8 * distance


def test_the_dyadic_bound_is_the_best_level_and_beats_the_papers():
    for k, samples in itertools.product([2, 3, 4, 7, 40], [1, 10, 1000, 10**6, 10**9]):
        levels = np.arange(1.0, 40)
        costs = np.cumsum(2 ** (levels * (k / 2 - 1))) / (2 * samples**0.5) + 2**-levels
        dyadic = mean_distance_bound(samples=samples, input_dim=k - 1)
        assert dyadic == pytest.approx(k**0.5 * min(1, costs.min()), rel=1e-6)
        assert k == 2 or dyadic < mean_distance_bound(samples=samples, input_dim=k - 1, method="paper")
    assert mean_distance_bound(samples=1000, input_dim=2, method="paper") == pytest.approx(0.62341, abs=1e-5)
    assert math.isfinite(mean_distance_bound(samples=1000, input_dim=10**5))


def test_the_generalisation_bound_covers_a_function_that_memorises_noise():
    x, test_x = torch.rand(2000, 1), torch.rand(2000, 1)
    y, test_y = torch.rand(2000, 1), torch.rand(2000, 1)
    for constant in (0, 1, 1000):
        fitted, tested = ((y.T + constant * (at - x.T).abs()).amin(1, True) for at in (x, test_x))
        gap = (F.huber_loss(tested, test_y) - F.huber_loss(fitted, y)).abs()
        assert gap < theory.generalisation_bound(constant, **GAP | {"samples": 2000, "diameter": 2**0.5})


def test_the_deviation_term_is_hoeffdings():
    options = GAP | {"diameter": 3}
    sure, unsure = (theory.generalisation_bound(2, **options | {"delta": d}) for d in (0.01, 1 - 1e-15))
    spread = 3 * math.dist((0, 0), (1, 2))  # of a loss of slope 1 in 2x - y
    assert math.exp(-2 * 100 * ((sure - unsure) / spread) ** 2) == pytest.approx(0.01, rel=1e-5)


def test_the_convergence_bound_holds_for_block_rates():
    model, x, y = problem([3, 1])
    smoothness = theory.local_smoothness(model, x, y)  # a quadratic's is global
    sizes, start, squares = torch.rand(40, 2).double() / smoothness, F.mse_loss(model(x), y).item(), []
    for row in sizes:
        gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        squares.append(sum(gradient.square().sum() for gradient in gradients))
        for parameter, size, gradient in zip(model.parameters(), row, gradients):
            parameter.data -= size * gradient
    for steps in (1, 5, 40):
        assert min(squares[:steps]) <= theory.convergence_bound(start, sizes[:steps], smoothness=smoothness)
    assert theory.convergence_bound(1, [[0.1, 0.0]], smoothness=1) == math.inf


def test_the_convergence_bound_is_met_by_one_step_on_a_parabola():
    w = torch.tensor(3.0, requires_grad=True)
    (gradient,) = torch.autograd.grad(2 * w**2, w)
    assert theory.convergence_bound(18, np.array([0.25]), smoothness=4) == gradient**2


@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("widths", [(1, 1), (2, 5, 4, 1)])
def test_local_smoothness_is_the_hessians_norm(widths, chunk_size):
    model, x, y = problem(widths)
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2).double())
    expected = hessian_eigenvalues(model, x, y).abs().max().item()
    model.float()
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        found = theory.local_smoothness(model, x.numpy(), y.flatten().numpy(), chunk_size=chunk_size)
    assert found == pytest.approx(expected, rel=1e-8)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_local_smoothness_counts_negative_curvature():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh()).double()
    nn.init.constant_(model[0].weight, 1)
    x = torch.ones(1, 1).double()
    (curvature,) = hessian_eigenvalues(model, x, -50 * x)
    assert curvature < 0
    assert theory.local_smoothness(model, x, -50 * x) == pytest.approx(-curvature.item())


@pytest.mark.parametrize(("samples", "lr"), [(30, 0.01), (30, 0.7), (2, 0.05), (30, 1e-12)])
def test_linear_descent_is_descent(samples, lr):
    model = nn.Linear(4, 1).double()
    x, y = torch.randn(samples, 4).double(), torch.randn(samples, 1).double()
    x[:, 3] = x[:, 2] / 2
    initial = nn.utils.parameters_to_vector(model.parameters())
    path = theory.linear_descent(x.numpy(), y, lr=lr, epochs=np.arange(30), initial=initial)
    optimiser = torch.optim.SGD(model.parameters(), lr)
    for weight, bias, lipschitz in zip(path.weight, path.bias, path.lipschitz):
        found = (weight, bias, lipschitz)
        expected = (model.weight[0], model.bias[0], lipkern.jacobian_norms(model, x[:1])[0])
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-13)
        optimiser.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimiser.step()


def test_linear_descent_from_zero_ends_at_the_shortest_solution():
    x, y = torch.randn(3, 6).double(), torch.randn(3).double()
    end = theory.linear_descent(x, y, lr=0.05, epochs=10**4)
    torch.testing.assert_close(
        torch.cat([end.weight, end.bias[None]]), F.pad(x, (0, 1), value=1).pinverse() @ y
    )


def plan(network=(1, 4, 1), rate=None, **changes):
    options = PLAN | {"target": 100, "delta": None if isinstance(network, nn.Module) else 0.1} | changes
    return theory.scale_for_target(network, rate or rates.Constant(), **options)


X = torch.ones(4, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan(target=1), "exceed the bound at the start"),
        (lambda: plan(epochs=math.inf), "finite sum"),
        (lambda: plan(rate=lambda t: 1, epochs=math.inf), "never to increase"),
        (lambda: plan(rate=lambda t: -1), "negative"),
        (lambda: plan(rate=rates.Constant), "rate must be"),
        (lambda: plan(epochs=0), "every scale"),
        (lambda: plan(delta=None), "delta"),
        (lambda: plan(delta=1), "delta"),
        (lambda: plan([3]), "network must list"),
        (lambda: plan(nn.Linear(1, 1), slope=2), "list of widths"),
        (lambda: plan(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))), "chain of linear layers"),
        (lambda: plan(nn.Conv1d(1, 1, 2), input_shape=(1, 4)), "chain of linear layers"),
        (lambda: plan(input_shape=1), "goes with a model"),
        (lambda: theory.generalisation_bound(-1, **GAP), "lipschitz"),
        (lambda: theory.generalisation_bound(1, **GAP | {"diameter": math.inf}), "bounded support"),
        (lambda: theory.generalisation_bound(1, **GAP, method="paper"), "input_dim of at least 2"),
        (lambda: theory.convergence_bound(1, [0.1, 0.6], smoothness=2), "1 / smoothness"),
        (lambda: theory.convergence_bound(1, [math.nan], smoothness=2), "at least 0"),
        (lambda: theory.convergence_bound(1, [], smoothness=2), "step_sizes"),
        (lambda: theory.convergence_bound(-1, [0.1], smoothness=2), "initial_loss"),
        (lambda: theory.local_smoothness(nn.Linear(1, 2), X, X), "shape of the model's output"),
        (lambda: theory.local_smoothness(nn.Linear(1, 1), X, X * math.nan), "finite"),
        (lambda: theory.local_smoothness(nn.Linear(1, 1), X[:0], X[:0]), "at least one sample"),
        (lambda: theory.local_smoothness(nn.Sequential(nn.Linear(1, 1), nn.Dropout()), X, X), "eval"),
        (lambda: theory.linear_descent(X, X[:3], lr=0.1, epochs=1), "y must have shape"),
        (lambda: theory.linear_descent(X / 0, X, lr=0.1, epochs=1), "x must be finite"),
        (lambda: theory.linear_descent(X, X, lr=0.1, epochs=[1.5]), "epochs"),
        (lambda: theory.linear_descent(X, X, lr=0.1, epochs=1, initial=X), "initial"),
        (lambda: theory.franke(X), "x must have shape"),
        (lambda: theory.forrester("x"), "tensor or NumPy"),
        (lambda: theory.gaussian_mlp([1, 0, 1]), "width"),
        (lambda: theory.gaussian_mlp([1, 2, 1], nn.Tanh()), "activation"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
