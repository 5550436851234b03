"""Tightness and time of the Lipschitz bounds, beside eclipse-nn where it is installed."""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lipkern
from benchmarks import jobs, measure

FORMAT_VERSION = 1


def _trained(widths: tuple[int, ...], target: Callable[[Tensor], Tensor]) -> nn.Module:
    model, x = jobs.network(widths, "tanh", "cpu"), torch.rand(200, widths[0])
    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(1000):
        adam.zero_grad()
        F.mse_loss(model(x), target(x).view(-1, 1)).backward()
        adam.step()
    return model


def _convolution(channels: int, out: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, out, size, stride, size // 2, bias=False), nn.BatchNorm2d(out))


class _Block(nn.Module):
    def __init__(self, channels: int, out: int) -> None:
        super().__init__()
        stride = out // channels
        self.body = nn.Sequential(
            _convolution(channels, out, 3, stride), nn.ReLU(True), _convolution(out, out, 3, 1)
        )
        self.skip = nn.Identity() if stride == 1 else _convolution(channels, out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def _resnet() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(_Block, widths, widths[1:]), *head).eval()


def _eclipse(model: nn.Module) -> float:
    from eclipse_nn import LipConstEstimator

    with contextlib.redirect_stdout(io.StringIO()):
        return float(LipConstEstimator(model=model).estimate(method="ECLipsE_Fast"))


def _dense_calls(model: nn.Module) -> dict[str, Callable[[], float]]:
    box = lipkern.Box(0, 1)
    calls = {
        "sampling": lambda: lipkern.lipschitz_lower(model, box, ascent_steps=0).value,
        "ascent": lambda: lipkern.lipschitz_lower(model, box).value,
        "bracket": lambda: lipkern.lipschitz_bounds(model, box).upper,
    }
    calls |= {
        method: functools.partial(lipkern.lipschitz_upper, model, method=method)
        for method in ("sdp", "fast", "product")
    }
    return calls | (
        {"eclipse-nn fast": lambda: _eclipse(model)} if importlib.util.find_spec("eclipse_nn") else {}
    )


def _resnet_calls(model: nn.Module) -> dict[str, Callable[[], float]]:
    return {
        "fast": functools.partial(lipkern.lipschitz_upper, model, method="fast", input_shape=(3, 224, 224))
    }


NETWORKS = {
    "forrester": lambda: _dense_calls(_trained((1, 100, 100, 1), lipkern.theory.forrester)),
    "franke": lambda: _dense_calls(_trained((2, 64, 64, 1), lipkern.theory.franke)),
    "relu": lambda: _dense_calls(
        nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    ),
    "resnet": lambda: _resnet_calls(_resnet()),
}


def _measured(call: Callable[[], float]) -> dict[str, float | None]:
    start, values = time.perf_counter(), []
    peak = measure.peak_bytes(lambda: values.append(call()), "cpu")
    first = time.perf_counter() - start
    seconds = first if first > 3 else measure.race({"": call}, "cpu", 3)[""].median
    return {"bound": values[0], "seconds": seconds, "peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bounds", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--out", type=Path, default=Path("results"))
    options, results = parser.parse_args(), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.networks:
        torch.manual_seed(0)
        results[name] = {}
        for label, call in NETWORKS[name]().items():
            results[name][label] = found = _measured(call)
            print(
                f"{name:10} {label:16} {found['bound']:12.6g} {found['seconds']:8.3f} s "
                f"{(found['peak_bytes'] or 0) / 1e6:6.0f} MB",
                flush=True,
            )
    record = {"format_version": FORMAT_VERSION, "hardware": measure.hardware("cpu"), "networks": results}
    (options.out / "bounds.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
