"""The native kernels, as `torch.ops.lipkern.*`, and their twins in plain torch.

`native` and `plain` offer the same functions of a `Network`; `engine_for` picks between them.
"""

from types import ModuleType

from torch import Tensor

from lipkern._kernels import library, native, plain
from lipkern._kernels.network import Network, Term


def backend_for(network: Network) -> str:
    """The name of what sweeps this network: an instruction set, "cuda" or "torch"."""
    backend = library.backend_for(network.weights[0])
    return backend.name if backend and backend.fits(network) else "torch"


def engine_for(network: Network) -> ModuleType:
    return plain if backend_for(network) == "torch" else native


def gram(left: list[Term], right: list[Term] | None, paired: bool, result: Tensor) -> None:
    """Writes the sum of the terms' products into `result`; see `plain.gram`."""
    (native if library.backend_for(result) else plain).gram(left, right, paired, result)
