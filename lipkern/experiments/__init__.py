"""The papers' experiments, as `python -m lipkern reproduce` runs them."""

from lipkern.experiments.results import load
from lipkern.experiments.runner import available, reproduce

__all__ = ["available", "load", "reproduce"]
