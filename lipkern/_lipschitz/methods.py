"""The upper bounds of a recorded model, in float64."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lipkern._base.errors import UnsupportedModel
from lipkern._lipschitz import branch, nodes, recursion, stretches
from lipkern._lipschitz.dense import Dense
from lipkern._lipschitz.nodes import Node

ROUNDING = 1 + 1e-9
_AUTO_WORK = recursion.OPTIMISED_STEPS * 2 * 256**3  # of "sdp" within "auto", in cubed widths
_FEWEST_STEPS = 10

Ends = tuple[Tensor, Tensor]  # of a flat box


def product_constants(
    order: list[Node], p: float, adjust: Callable[[Node, dict[Node, float]], float]
) -> dict[Node, float]:
    """Each node's constant by its own rule, and then as `adjust` has it."""
    constants: dict[Node, float] = {}
    for node in order:
        found = node.constant(p, [constants[source] for source in node.inputs])
        constants[node] = math.inf if math.isnan(found) else found  # zero times an overflow
        constants[node] = adjust(node, constants)
    return constants


class Bounds:
    """The methods, each already multiplied by `ROUNDING`. `box` makes them local to it."""

    def __init__(self, last: Node, p: float, box: Ends | None) -> None:
        self.last, self.p, self.box = last, p, box
        self.order = nodes.in_order(last)
        self.starts = stretches.starts_of(self.order)
        self._ends = {last} | {
            source for node in self.order if node not in self.starts for source in node.inputs
        }
        self.chain = functools.cache(lambda end: stretches.chain_between(self.starts[end], end))

    def constants(self, of_chain: Callable[[Dense, Ends | None], float] | None) -> dict[Node, float]:
        def tightened(node: Node, constants: dict[Node, float]) -> float:
            if of_chain is None or node not in self._ends or (start := self.starts.get(node)) is None:
                return constants[node]
            chain, box = self.chain(node), self.box if start is self.order[0] else None
            if not all(weight.isfinite().all() for weight in chain.weights):
                return constants[node]
            return min(constants[node], constants[start] * of_chain(chain, box))

        return product_constants(self.order, self.p, tightened)

    def product(self) -> float:
        return self.constants(None)[self.last] * ROUNDING

    def closed_form(self, chain: Dense, box: Ends | None) -> float:
        # Narrower slopes do not always give a smaller closed form.
        choices = [(chain.weights, chain.global_slopes()), *([_local(chain, box)] if box else [])]
        bounds = [recursion.Recursion(*choice).closed_form(self.p) for choice in choices]
        if self.p != 2:
            bounds.append(torch.linalg.matrix_norm(recursion.interval_jacobian(*choices[-1]), self.p).item())
        return min((bound for bound in bounds if not math.isnan(bound)), default=math.inf)

    def fast(self) -> float:
        return self.constants(self.closed_form)[self.last] * ROUNDING

    def sdp(self, *, is_rationed: bool = False, deadline: float = math.inf) -> float:
        def optimised(chain: Dense, box: Ends | None) -> float:
            affordable = _AUTO_WORK // max(1, sum(len(weight) ** 3 for weight in chain.weights))
            steps = min(recursion.OPTIMISED_STEPS, affordable) if is_rationed else recursion.OPTIMISED_STEPS
            if steps < _FEWEST_STEPS:
                return self.closed_form(chain, box)
            engine = recursion.Recursion(
                *(_local(chain, box) if box else (chain.weights, chain.global_slopes()))
            )
            return min(self.closed_form(chain, box), engine.optimised(self.p, steps, deadline))

        return self.constants(optimised)[self.last] * ROUNDING

    @property
    def is_one_chain(self) -> bool:
        return self.starts.get(self.last) is self.order[0]

    def branch(self, *, lower: float, upper: float, rtol: float, deadline: float) -> branch.Outcome:
        """The witness, if there is a new one, is a flat point of the box."""
        if self.box is None:
            raise ValueError('method="branch" needs a Box or a Ball as its domain, got none')
        if not self.is_one_chain:
            raise UnsupportedModel(
                'method="branch" takes dense layers and activations only. Use method="auto".'
            )
        low, high = self.box
        rtol = max(0.0, (1 + rtol) / ROUNDING**2 - 1)
        found = branch.search(
            *self.chain(self.last).on(low, high),
            self.p,
            lower=lower,
            upper=upper,
            rtol=rtol,
            deadline=deadline,
        )
        point = None if found.point is None else low.masked_scatter(low < high, found.point)
        return branch.Outcome(min(upper, found.upper * ROUNDING), found.lower, point)


def _local(chain: Dense, box: Ends) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    chain, low, high = chain.on(*box)
    return chain.weights, chain.local_slopes(low, high)
