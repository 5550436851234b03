"""What a call costs besides its kernel, on one sample: `python -m benchmarks.overhead`."""

import functools

import torch
from torch import Tensor, nn

import lipkern
from benchmarks import jobs, measure

_HEADER = "| job | nn.Sequential, µs | at best | recording adds, µs | at best |\n|---|--:|--:|--:|--:|"


class HandWritten(nn.Module):
    def __init__(self, stock: nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.last = stock[::2]

    def forward(self, x: Tensor) -> Tensor:
        return self.last(torch.tanh(self.second(torch.tanh(self.first(x)))))


def main() -> None:
    stock, x, y = jobs.problem(jobs.WORKLOADS["norms-paper"], 1, "cpu")
    print(f"{measure.hardware('cpu')}\n\n{_HEADER}")
    for job in ("norms", "ntk", "lip"):
        models = {"stock": stock, "recorded": HandWritten(stock)}
        calls = {
            label: functools.partial(jobs.public_call, lipkern, job, model, x, y)
            for label, model in models.items()
        }
        read, recorded = measure.race(calls, "cpu", 51).values()
        cells = read.median, read.fastest, recorded.median - read.median, recorded.fastest - read.fastest
        print(f"| {job} | {' | '.join(f'{1e6 * seconds:.0f}' for seconds in cells)} |")


if __name__ == "__main__":
    main()
