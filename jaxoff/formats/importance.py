"""An importance matrix, before a format has laid it out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Importance(NamedTuple):
    """Of so many samples of that length.

    Attributes:
        sums: by the leaf name of each layer's kernel, [in + 1]: the sum of each input's squares,
            and last the number of tokens that the layer has read.
    """

    sums: Mapping[str, np.ndarray]
    samples: int
    length: int
