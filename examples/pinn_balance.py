"""Solves u'' = -(2 pi)^2 sin(2 pi x), u(0) = u(1) = 0, weighing each loss term by its block of the NTK."""

import argparse
import math

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

import lipkern

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()


class SecondDerivative(nn.Module):
    def __init__(self, u: nn.Module) -> None:
        super().__init__()
        self.u = u

    def forward(self, x: Tensor) -> Tensor:
        return vmap(grad(grad(lambda point: self.u(point[None])[0])))(x[:, 0])[:, None]


ends, inside = torch.tensor([[0.0], [1.0]]), torch.linspace(0, 1, 40)[:, None]
exact = torch.sin(2 * math.pi * inside)
for is_balanced in (False, True):
    torch.manual_seed(0)
    u = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
    nn.init.normal_(u[0].weight, std=5), nn.init.normal_(u[0].bias, std=3)
    curvature, weight = SecondDerivative(u), 1.0
    adam = torch.optim.Adam(u.parameters(), 3e-3)
    for step in range(options.steps):
        if is_balanced and step % 100 == 0:
            # Each term's error falls at a speed set by its block's eigenvalues, so make their means equal.
            boundary, residual = lipkern.empirical_ntk(u, ends), lipkern.empirical_ntk(curvature, inside)
            weight = (residual.diagonal().mean() / boundary.diagonal().mean()).item()
        adam.zero_grad()
        loss = (curvature(inside) + (2 * math.pi) ** 2 * exact).square().mean() + weight * u(
            ends
        ).square().mean()
        loss.backward()
        adam.step()
    print(f"boundary weight {weight:6.1f}: largest error {(u(inside) - exact).abs().max():.4f}")

boundary, residual = lipkern.empirical_ntk(u, ends), lipkern.empirical_ntk(curvature, inside)
cross = lipkern.empirical_ntk(u, ends, inside, model2=curvature)
coupling = cross / (boundary.diagonal()[:, None] * residual.diagonal()).sqrt()
print(f"the two terms' gradients have cosines of up to {coupling.abs().max():.2f}")
