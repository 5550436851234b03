"""Random MLPs of every shape, beside the eager rival: `python -m benchmarks.survey`."""

import argparse
import itertools
import json
import math
import random
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lipkern
from benchmarks import jobs, measure, rivals

FORMAT_VERSION = 1
JOBS = ("norms", "ntk", "lip")
_ACTIVATIONS = [name for name in rivals.ACTIVATIONS if name not in ("cos5", "cos30")]
_FEWEST, _CHECKED = 256, 61  # samples


class Case(NamedTuple):
    job: str
    widths: tuple[int, ...]
    activation: str
    samples: int
    dtype: str

    def multiply_adds(self) -> float:
        """The rival's, roughly."""
        weights, outputs = sum(i * o for i, o in itertools.pairwise(self.widths)), self.widths[-1]
        passes = {"norms": 1, "ntk": outputs, "lip": min(self.widths[0], outputs)}[self.job]
        gram = self.samples * (1 + outputs) * sum(self.widths[1:-1]) if self.job == "ntk" else 0
        return self.samples * ((1 + passes) * weights + gram)


def draw(job: str, index: int, seed: int, most_work: float) -> Case:
    rng = random.Random(f"{job} {index} {seed}")

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    widths = (*(log_uniform(1, 2048) for _ in range(rng.randint(2, 12))), log_uniform(1, 100))
    activation = _ACTIVATIONS[index % len(_ACTIVATIONS)]
    samples = log_uniform(_FEWEST, 4096 if job == "ntk" else 16384)
    case = Case(job, widths, activation, samples, rng.choice(["float32", "float64"]))
    while case.multiply_adds() > most_work and case.samples > _FEWEST:
        case = case._replace(samples=max(_FEWEST, case.samples // 2))
    return case


def run(case: Case, device: str, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype, by_hand = getattr(torch, case.dtype), rivals.BY_HAND[case.job]
    model = jobs.network(case.widths, case.activation, device).to(dtype)
    x, y = (torch.randn(case.samples, case.widths[end], dtype=dtype, device=device) for end in (0, -1))
    layers, activation = rivals.layers_of(model), rivals.ACTIVATIONS[case.activation]
    error = jobs.check(case.job, case.activation, model, x[:_CHECKED], y[:_CHECKED])
    calls = {
        "lipkern": lambda: jobs.public_call(lipkern, case.job, model, x, y),
        "eager": lambda: by_hand(layers, activation, x, y),
    }
    timings = measure.race(calls, device, rounds)
    # Noise only ever adds time, and a case is too brief to average it out.
    seconds = {label: timing.fastest for label, timing in timings.items()}
    return case._asdict() | seconds | {"ratio": seconds["eager"] / seconds["lipkern"], "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--cases", type=int, default=44, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--most-work", type=float, default=5e10, help="multiply-adds; past it N is halved")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options, results = parser.parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    measure.keep_freed_memory()
    measure.wake_cores()
    for job, index in itertools.product(options.jobs, range(options.cases)):
        case = draw(job, index, options.seed, options.most_work)
        results.append(found := run(case, options.device, options.rounds))
        described = jobs.describe(case.widths, case.activation, case.samples)
        print(
            f"{found['ratio']:6.2f} {1e3 * found['lipkern']:8.2f} ms  {job} {case.dtype} {described}",
            flush=True,
        )
    print("\n| job | cases | geometric mean | worst | best |\n|---|--:|--:|--:|--:|")
    for job in (*options.jobs, "all"):
        ratios = [result["ratio"] for result in results if job in (result["job"], "all")]
        mean = statistics.geometric_mean(ratios)
        print(f"| {job} | {len(ratios)} | {mean:.2f} | {min(ratios):.2f} | {max(ratios):.1f} |")
    record = {
        "format_version": FORMAT_VERSION,
        "hardware": measure.hardware(options.device),
        "cases": results,
    }
    (options.out / f"survey-{options.device}.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
