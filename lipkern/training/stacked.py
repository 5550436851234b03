"""Several MLPs of one architecture, trained as one stack. An epoch never waits for a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lipkern import interrupts, kernels
from lipkern.kernels import library
from lipkern.kernels.network import Network, Objective, split_flat
from lipkern.lipschitz.product import norm_product, spectral_bounds
from lipkern.paths.fused import FusedPath, restricted
from lipkern.training import groups, rule
from lipkern.training.gradients import cheap_norms

_CHECK_EVERY = 100  # epochs between looks at a GPU's flag for a non-finite gradient
_WARM_UP = 2  # eager epochs before a graph is captured


def _stack(networks: list[Network]) -> Network:
    weights = [torch.stack(same) for same in zip(*(network.weights for network in networks))]
    biases = [
        None if same[0] is None else torch.stack(same)
        for same in zip(*(network.biases for network in networks))
    ]
    return Network(weights, biases, networks[0].activations)


class Stack:
    """`settings` has each run's parameter group by name, and `options` the optimisers' other arguments."""

    def __init__(
        self,
        paths: list[FusedPath],
        x: Tensor,
        objective: Objective,
        settings: list[dict[str, dict[str, Any]]],
        options: dict[str, Any],
        epochs: int,
    ) -> None:
        self.paths, self.x, self.objective, self.options = paths, x, objective, options
        self.network, names = _stack([path.network for path in paths]), paths[0].chain.names
        self.engine, backend = kernels.engine_for(self.network), library.backend_for(x)
        self.may_wait = backend.name != "cuda" if backend else x.is_cpu
        self.can_replay = x.is_cuda and library.backend_on(x.device) is not None
        self.slots = [slot for slot, name in enumerate(names) if name in settings[0]]
        held = [block for pair in zip(self.network.weights, self.network.biases) for block in pair]
        self.blocks = [block for slot, block in enumerate(held) if slot in self.slots and block is not None]
        self.weights = [index for index, slot in enumerate(self.slots) if slot % 2 == 0]
        self.constant = norm_product(
            self.network, frozenset(self.slots[index] // 2 for index in self.weights)
        )

        table = [[run[str(names[slot])] for slot in self.slots] for run in settings]
        self.lr = self.constant.new_tensor([[group["lr"] for group in row] for row in table])
        scale = self.lr.new_tensor([[group["scale"] or math.nan for group in row] for row in table])
        self.ledger = rule.Ledger(scale, torch.zeros_like(scale), torch.full_like(scale, math.inf))
        functions = {id(group["rate"]): group["rate"] for row in table for group in row}
        times = range(1 - options["start"], epochs + 1 - options["start"])
        self.rates = scale.new_tensor(
            [[groups.rate_at(rate, t) for rate in functions.values()] for t in times]
        )
        self.which_rate = torch.tensor(
            [[[*functions].index(id(g["rate"])) for g in row] for row in table], device=x.device
        )
        self.switch = options["start"] if any(rate is not None for rate in functions.values()) else epochs

        self.origins = self._norms()
        self.clock = torch.zeros(1, dtype=torch.int64, device=x.device)  # completed steps
        self.healthy = torch.ones((), dtype=torch.bool, device=x.device)
        self.history = scale.new_full((4, len(paths), epochs), math.nan)  # loss, lower, upper, certificate
        self.points: tuple[Tensor, Tensor | None] | None = None  # for the lower bound, with the free axes

    def _norms(self) -> Tensor:
        norms = [spectral_bounds(self.blocks[index]) for index in self.weights]
        return torch.stack(norms, 1) if norms else self.lr[:, :0]

    def _step(self) -> Tensor:
        """Returns the mean losses. After a non-finite gradient, no step changes anything."""
        samples, target = self.x.shape[-2], self.options["target"]
        flat, statistics = self.engine.sums(self.network, self.x, self.objective)
        gradients = split_flat(self.network, flat / samples)
        norms = (
            cheap_norms(self.network, statistics) if self.options["cap"] == "cheap" else statistics
        ).unbind(1)
        gradients, sums = (
            [gradients[slot] for slot in self.slots],
            torch.stack([norms[s] for s in self.slots], 1).double(),
        )
        self.healthy &= (
            sums.sum() + sum(gradient.sum(dtype=torch.float64) for gradient in gradients)
        ).isfinite()
        limit = (
            None
            if target is None
            else rule.Limit(target, self.options["enforce"], self.weights, self.constant, self.may_wait)
        )
        g = self.rates.index_select(0, self.clock).take(self.which_rate)
        stepped, ledger = rule.step(self.blocks, gradients, sums, samples, self.lr, g, self.ledger, limit)
        with interrupts.deferred():
            for old, new in zip([*self.blocks, *self.ledger], [*stepped, *ledger]):
                torch.where(self.healthy, new, old, out=old)
        return statistics[:, -1].double() / samples

    def _lower(self, points: Tensor, free: Tensor | None) -> Tensor:
        if free is not None and not len(free):
            return torch.zeros_like(self.constant)
        where = self.engine.input_norms(*restricted(self.network, points, free), 2.0)[2]
        network, witnesses = restricted(
            self.network.to(torch.float64), points.index_select(0, where)[:, None].double(), free
        )
        return kernels.engine_for(network).input_norms(network, witnesses, 2.0)[1]

    def _epoch(self, decays: bool) -> None:
        loss = self._step()
        lower = upper = torch.full_like(loss, math.nan)
        if self.points or not decays:
            norms = self._norms()
            upper = certificate = self.constant * norms.prod(1)
        if self.points:
            lower = self._lower(*self.points)
        if decays:
            certificate = rule.certified(
                self.constant, self.origins, self.ledger, self.weights, self.options["target"]
            )
        else:
            self.origins.copy_(norms)
            self.ledger.travel.zero_()
        self.history.index_copy_(2, self.clock, torch.stack([loss, lower, upper, certificate])[:, :, None])
        self.clock += self.healthy

    def epoch(self, index: int) -> bool:
        """Runs one epoch, and returns False once a non-finite gradient is known of."""
        decays = index >= self.switch
        if index in (0, self.switch):
            self._run: Callable[[], None] = functools.partial(self._epoch, decays)
        elif self.can_replay and index - (self.switch if decays else 0) == _WARM_UP:
            graph = torch.cuda.CUDAGraph()
            with (
                torch.cuda.device(self.x.device),
                torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
            ):
                self._run()
            self._run = graph.replay
        self._run()
        is_due = self.may_wait or (index + 1) % _CHECK_EVERY == 0 or index + 1 == self.history.shape[2]
        return not is_due or bool(self.healthy)

    def write_back(self) -> None:
        with interrupts.deferred():
            for run, path in enumerate(self.paths):
                for slot, block in zip(self.slots, self.blocks):
                    name = str(path.chain.names[slot])
                    path.subject.parameters[name].copy_(path.as_held(name, block[run]))
