"""The ways to compute with a model. Each offers the methods of `Path`, on one chunk at a time."""

from lipkern._base.data import Batch
from lipkern._base.errors import optional_callable
from lipkern._capture.mlp import find_mlp
from lipkern._capture.rules import Selector
from lipkern._capture.subject import Subject
from lipkern._paths.factored import FactoredPath
from lipkern._paths.fused import FusedPath
from lipkern._paths.path import Path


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
