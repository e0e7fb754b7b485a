"""Describes the work that every contender does, as plain data. It needs no JAX or PyTorch."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

BRANCHES = 6


class Block(NamedTuple):
    """Rows of one length. Shapes: B rows, L tokens a row, Q scored slots a row."""

    tokens: np.ndarray  # BxL
    at: np.ndarray  # BxQ; the positions that predict
    target: np.ndarray  # BxQ
    weight: np.ndarray  # BxQ; 1 where the loss counts


@dataclasses.dataclass(frozen=True)
class Work:
    """Six branches of one preset.

    Attributes:
        settings: The experiment's, by dotted path.
        weights: Our initial ones, by path.
        batches: Drawn beforehand, so that the peer pays nothing for its data.
    """

    settings: dict
    weights: dict[str, np.ndarray]
    batches: list[list[Block]]
    evaluation: list[Block]

    @property
    def has_small_vocabulary(self) -> bool:
        """Whether it pays to run the first layer's projections once for each token."""
        tokens = sum(block.tokens.size for block in self.batches[0])
        return 2 * len(self.weights["embed/embedding"]) <= tokens

    @property
    def has_few_scored(self) -> bool:
        """Whether it can pay PyTorch to give up its causal kernel in the last layer."""
        return all(2 * block.at.size <= block.tokens.size for block in self.batches[0])

    def flops(self, *, saves_first: bool, saves_last: bool) -> float:
        """Counts the FLOPs of one update's matrix products, with its share of evaluation.

        Args:
            saves_first: Whether the first layer projects each token of the vocabulary once.
            saves_last: Whether the last layer runs only where it is scored.
        """
        layers = self.settings["model.layers"]
        width = self.settings["model.width"]
        after_attention = (1 + 3 * self.settings["model.mlp_ratio"]) * width**2
        vocabulary = len(self.weights["embed/embedding"])
        logits = self.weights.get("unembed/kernel", self.weights["embed/embedding"]).size

        def forward(block: Block) -> float:
            tokens = block.tokens.size
            scored = block.at.size
            length = block.tokens.shape[1]
            queries = (layers - 1) * tokens + (scored if saves_last else tokens)
            spared = tokens - vocabulary if saves_first else 0
            projections = (queries + 2 * layers * tokens - 3 * spared) * width**2
            attention = queries * (2 * length * width + after_attention)
            return 2.0 * (projections + attention + scored * logits)

        evaluation = sum(map(forward, self.evaluation)) / self.settings["evaluation.every"]
        return 3 * sum(map(forward, self.batches[0])) + evaluation


class Variant(NamedTuple):
    """One way to run our side."""

    precision: str
    branches: int = BRANCHES
    in_turn: bool = False
    exact_replay: bool = True
    xla_flags: str = ""


class Style(NamedTuple):
    """One way to write the work in PyTorch."""

    compiled: bool
    ensemble: bool = False
    savings: bool = True


class Contender(Protocol):
    """One way to do the work. Each call returns once the device has finished."""

    def train(self, updates: int) -> None: ...

    def evaluate(self) -> None: ...

    def device_bytes(self) -> int | None:
        """Returns the most bytes that it has held on a GPU, or None on a CPU."""
