"""The papers' experiments, as `python -m lipkern reproduce` runs them."""

from lipkern.experiments._results import load
from lipkern.experiments._runner import available, reproduce

__all__ = ["available", "load", "reproduce"]
