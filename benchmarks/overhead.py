"""What a call costs besides its kernel, on one sample: `python -m benchmarks.overhead`."""

import functools

import torch
from torch import Tensor, nn

import lipkern
from benchmarks import jobs, measure


class HandWritten(nn.Module):
    def __init__(self, stock: nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.last = stock[::2]

    def forward(self, x: Tensor) -> Tensor:
        return self.last(torch.tanh(self.second(torch.tanh(self.first(x)))))


def main() -> None:
    stock, x, y = jobs.problem(jobs.WORKLOADS["norms-paper"], 1, "cpu")
    print(f"{measure.hardware('cpu')}\n\n| job | nn.Sequential, us | recording adds, us |\n|---|--:|--:|")
    for job in ("norms", "ntk", "lip"):
        models = {"stock": stock, "recorded": HandWritten(stock)}
        calls = {
            label: functools.partial(jobs.public_call, lipkern, job, model, x, y)
            for label, model in models.items()
        }
        read, recorded = (1e6 * timing.median for timing in measure.race(calls, "cpu", 9).values())
        print(f"| {job} | {read:.0f} | {recorded - read:.0f} |")


if __name__ == "__main__":
    main()
