"""What the reads need of a model. Each framework has one small adapter.

Shapes: N questions, B rows, L tokens a row, V logits, Y layers, H heads.
"""

from typing import Protocol

import numpy as np


class Readable(Protocol):
    """A causal model with fixed weights, whose attention can be recorded and forced."""

    def ask(
        self, tokens_NxL: np.ndarray, at_N: np.ndarray, layer: int | None, allowed_NxL: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the NxV logits and the NxYxHxL attention at each row's position `at`.

        In `layer`, if one is given, that position attends to its allowed positions alone.
        """

    def attention(self, tokens_BxL: np.ndarray) -> np.ndarray:
        """Returns the BxYxHxLxL attention of every position."""
