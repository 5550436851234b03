"""Loads the native module, and chooses which of its back ends serves a tensor."""

import contextlib
import functools
import hashlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch  # before the native module, so that both use torch's OpenMP runtime
from torch import Tensor

from lipkern._kernels.network import Network

PRECISIONS = {torch.float32: 0, torch.float64: 1}
INSTRUCTION_SETS = ("avx512", "avx2", "portable")
_SOURCES = Path(__file__).parents[2] / "csrc"
_REBUILD = "Run `make build` in the checkout, or `pip install .` there for another environment."


def source_hash(folder: Path, with_cuda: bool) -> str:
    """As CMakeLists.txt computes it."""
    files = (path for path in folder.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    built = (path for path in files if with_cuda or path.parent.name != "cuda")
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in built)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _load() -> ModuleType:
    try:
        native = importlib.import_module("lipkern._native")
    except ModuleNotFoundError as error:
        raise ImportError(f"lipkern's kernels are not built. {_REBUILD}") from error
    is_checkout = (_SOURCES / "common" / "jobs.h").exists()
    if is_checkout and native.source_hash != source_hash(_SOURCES, bool(native.cuda_build)):
        raise ImportError(
            f"lipkern's kernels were built from other sources than those in {_SOURCES}. {_REBUILD}"
        )
    return native


module = _load()


class Backend(NamedTuple):
    name: str
    module: ModuleType
    kernels: Any

    def fits(self, network: Network) -> bool:
        if self.name != "cuda":
            return True
        nothing = [0] * len(network.weights)
        shape = self.module.Chain(0, 1, network.widths, nothing, nothing, nothing, 3 * nothing)
        return bool(self.kernels.fits(shape, network.weights[0].device.index or 0))

    def context(self, device: torch.device) -> tuple[int, int, int, Any]:
        """Threads, device, stream and allocator. Workspace lives as long as the tuple does."""
        if self.name != "cuda":
            return torch.get_num_threads(), 0, 0, None
        blocks: list[Tensor] = []

        def allocate(size: int) -> int:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
            return blocks[-1].data_ptr()

        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        return 1, device.index or 0, stream, allocate


def instruction_sets() -> list[str]:
    """Those that this build and this processor both have, fastest first."""
    return [name for name in INSTRUCTION_SETS if name in module.backends]


def _default_for_cpu() -> Backend:
    name = os.environ.get("LIPKERN_ISA") or instruction_sets()[0]
    if name not in instruction_sets():
        raise ImportError(f"LIPKERN_ISA must be one of {instruction_sets()} on this machine, got {name!r}")
    return Backend(name, module, module.backends[name])


_for_cpu: Backend | None = _default_for_cpu()


@contextlib.contextmanager
def using(name: str, source: ModuleType = module) -> Iterator[None]:
    """For tests and benchmarks: sends CPU tensors to one back end of `source`, or to "torch"."""
    global _for_cpu
    before, _for_cpu = _for_cpu, None if name == "torch" else Backend(name, source, source.backends[name])
    try:
        yield
    finally:
        _for_cpu = before


@functools.cache
def _for_card(index: int) -> Backend | None:
    usable = (
        "cuda" in module.backends
        and not torch.version.hip
        and torch.cuda.get_device_capability(index) >= (8, 0)
    )
    return Backend("cuda", module, module.backends["cuda"]) if usable else None


def backend_on(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        return _for_cpu
    return _for_card(device.index or 0) if device.type == "cuda" else None


def backend_for(tensor: Tensor, *, double_on_cuda: bool = False) -> Backend | None:
    """None where plain torch must serve."""
    backend = _for_cpu if tensor.is_cpu else backend_on(tensor.device)
    if tensor.dtype is torch.float32 or backend is None:
        return backend
    return backend if tensor.dtype is torch.float64 and (double_on_cuda or backend.name != "cuda") else None
