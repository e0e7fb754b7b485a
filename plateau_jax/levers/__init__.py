"""The levers. Each is one class in one file; `__all__` is the list that `--arm` knows."""

from plateau_jax.levers.attention_dropout import AttentionDropout
from plateau_jax.levers.base import Lever
from plateau_jax.levers.dense_restatements import DenseRestatements
from plateau_jax.levers.fixed_map import FixedMap
from plateau_jax.levers.fresh_adamw import FreshAdamW
from plateau_jax.levers.half_rate import HalfRate
from plateau_jax.levers.knob import Knob
from plateau_jax.levers.length_ramp import LengthRamp
from plateau_jax.levers.mastery_gate import MasteryGate
from plateau_jax.levers.matched_adamw import MatchedAdamW
from plateau_jax.levers.more_mentions import MoreMentions
from plateau_jax.levers.muon import Muon
from plateau_jax.levers.nudge import Nudge
from plateau_jax.levers.placebo import Placebo
from plateau_jax.levers.repeats import Repeats
from plateau_jax.levers.reuse_words import ReuseWords
from plateau_jax.levers.score_noise import ScoreNoise
from plateau_jax.levers.sharpen import Sharpen
from plateau_jax.levers.short_rows import ShortRows
from plateau_jax.levers.shrink_perturb import ShrinkPerturb
from plateau_jax.levers.staged_length import StagedLength
from plateau_jax.levers.supervise_attention import SuperviseAttention
from plateau_jax.levers.swap_half import SwapHalf
from plateau_jax.levers.weight_noise import WeightNoise

__all__ = [
    "AttentionDropout",
    "DenseRestatements",
    "FixedMap",
    "FreshAdamW",
    "HalfRate",
    "Knob",
    "LengthRamp",
    "MasteryGate",
    "MatchedAdamW",
    "MoreMentions",
    "Muon",
    "Nudge",
    "Placebo",
    "Repeats",
    "ReuseWords",
    "ScoreNoise",
    "Sharpen",
    "ShortRows",
    "ShrinkPerturb",
    "StagedLength",
    "SuperviseAttention",
    "SwapHalf",
    "WeightNoise",
]


def is_ours(lever: Lever) -> bool:
    """Whether it is built in. A user's subclass of such a one is not."""
    return any(type(lever) is globals()[name] for name in __all__)
