"""Time and memory at each workload's N and at ten times that: `python -m benchmarks.growth`."""

import argparse
import math

import torch

import lipkern
from benchmarks import jobs, measure
from lipkern._base import memory

_FACTOR = 10
_HEADER = "| workload | N grows by | ms | grows by | MB beside the result | then |\n|---|--:|--:|--:|--:|--:|"


def _result_bytes(workload: jobs.Workload, samples: int) -> int:
    per_sample = {"ntk": samples, "norms": 2 * (len(workload.widths) - 1)}.get(workload.job, 1)
    return 4 * samples * per_sample


def _cost(workload: jobs.Workload, samples: int, device: str) -> tuple[float, float]:
    """Milliseconds, and megabytes beyond the inputs and the result."""
    problem = jobs.problem(workload, samples, device)

    def call() -> object:
        return jobs.public_call(lipkern, workload.job, *problem)

    peak = measure.peak_bytes(call, device)
    beside = math.nan if peak is None else max(0, peak - _result_bytes(workload, samples))
    return 1e3 * measure.race({"": call}, device, 3)[""].median, beside / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    measure.wake_cores()
    print(f"{measure.hardware(device)}\n\n{_HEADER}")
    for name, workload in jobs.WORKLOADS.items():
        torch.manual_seed(0)
        samples, factor = workload.samples(device), _FACTOR
        while _result_bytes(workload, factor * samples) > 0.7 * memory.available_bytes(torch.device(device)):
            factor -= 1
        (time, held), (long, more) = (_cost(workload, count, device) for count in (samples, factor * samples))
        print(
            f"| {name} | {factor} | {time:,.4g} | {long / time:.1f} | {held:,.0f} | {more:,.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
