"""The ways to compute with a model. Each offers the methods of `Path`, on one chunk at a time."""

from lipkern.capture.mlp import find_mlp
from lipkern.capture.rules import Selector
from lipkern.capture.subject import Subject
from lipkern.data import Batch
from lipkern.errors import optional_callable
from lipkern.paths.factored import FactoredPath
from lipkern.paths.fused import FusedPath
from lipkern.paths.path import Path


def choose(subject: Subject, batch: Batch, output: Selector | None = None) -> Path:
    found = find_mlp(subject, batch, output)
    return (
        FactoredPath(subject, output, found, batch) if isinstance(found, str) else FusedPath(subject, found)
    )


def choose_deterministic(subject: Subject, batch: Batch, output: Selector | None) -> Path:
    """For the calls that need the model to be one function of its input."""
    optional_callable("output", output)
    path = choose(subject, batch, output)
    path.refuse_random(batch)
    return path
