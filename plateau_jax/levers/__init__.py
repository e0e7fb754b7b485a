"""The built-in levers, one module for each family. Every class in `__all__` can be an arm."""

from plateau_jax.levers.any_optimizer import Optimizer
from plateau_jax.levers.attention import AttentionDropout, ScoreNoise, Sharpen, SuperviseAttention
from plateau_jax.levers.base import Lever
from plateau_jax.levers.checks import Nudge, Placebo
from plateau_jax.levers.chosen import Freeze, Reinit
from plateau_jax.levers.curricula import LengthRamp, MasteryGate, ShortRows, StagedLength
from plateau_jax.levers.optimizers import FreshAdamW, HalfRate, MatchedAdamW, Muon
from plateau_jax.levers.rows import (
    DenseRestatements,
    FixedMap,
    Knob,
    MoreMentions,
    Repeats,
    ReuseWords,
)
from plateau_jax.levers.training import BatchSize, Grokfast, Rate, WeightDecay
from plateau_jax.levers.weights import ShrinkPerturb, SwapHalf, WeightNoise

__all__ = [
    "AttentionDropout",
    "BatchSize",
    "DenseRestatements",
    "FixedMap",
    "Freeze",
    "FreshAdamW",
    "Grokfast",
    "HalfRate",
    "Knob",
    "LengthRamp",
    "MasteryGate",
    "MatchedAdamW",
    "MoreMentions",
    "Muon",
    "Nudge",
    "Optimizer",
    "Placebo",
    "Rate",
    "Reinit",
    "Repeats",
    "ReuseWords",
    "ScoreNoise",
    "Sharpen",
    "ShortRows",
    "ShrinkPerturb",
    "StagedLength",
    "SuperviseAttention",
    "SwapHalf",
    "WeightDecay",
    "WeightNoise",
]


def is_ours(lever: Lever) -> bool:
    """Returns whether the lever has no code of a user's, as their subclass of ours has."""
    if isinstance(lever, Optimizer) and callable(lever.rule):
        return False
    return any(type(lever) is globals()[name] for name in __all__)
