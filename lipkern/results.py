"""The types that calls return. They print briefly and pickle, and `.numpy()` converts their tensors."""

from lipkern._gradients.clipping import ClippedGrads
from lipkern._lipschitz.lower import LowerBound
from lipkern._lipschitz.upper import Bracket
from lipkern._ntk.spectrum import Spectrum
from lipkern._paths.path import Explanation
from lipkern._training.fit import History

__all__ = ["Bracket", "ClippedGrads", "Explanation", "History", "LowerBound", "Spectrum"]
