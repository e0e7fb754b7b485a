"""Test a fix for a loss plateau by branching treated and control runs from one checkpoint.

Names load on first use, so importing the package imports no JAX and changes no global state.
Only the names in `__all__` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "Experiment": "experiments.experiment",
    "Lever": "levers.base",
    "Metric": "verdict.metric",
    "Model": "models.base",
    "Start": "training.start",
    "Stopped": "errors",
    "Task": "tasks.base",
    "Transformer": "models.transformer",
    "TwoFactors": "paper.two_factors",
    "UsageError": "errors",
    "branch_loop": "api.branch_loop",
    "branch_test": "api.branch_test",
    "check": "api.check",
    "diagnose": "api.diagnose",
    "dot_product_attention": "models.tap",
    "heads": "api.heads",
    "judge": "api.judge",
    "load": "loading",
    "muon": "optimizers",
    "pool": "api.pool",
    "preset": "experiments.presets",
    "reproduce": "paper.reproduce",
    "runs": "api.listing",
    "search": "api.search",
    "setup": "devices",
    "tap": "models.tap",
    "tapped_attention": "models.tap",
    "train": "api.train",
    "zoology_mqar": "tasks.mqar",
}
__all__ = [
    "Experiment",
    "Lever",
    "Metric",
    "Model",
    "Start",
    "Stopped",
    "Task",
    "Transformer",
    "TwoFactors",
    "UsageError",
    "branch_loop",
    "branch_test",
    "check",
    "diagnose",
    "dot_product_attention",
    "heads",
    "judge",
    "levers",
    "load",
    "muon",
    "pool",
    "preset",
    "reproduce",
    "runs",
    "search",
    "setup",
    "tap",
    "tapped_attention",
    "train",
    "zoology_mqar",
]

if TYPE_CHECKING:
    from plateau_jax import levers
    from plateau_jax.api.branch_loop import branch_loop
    from plateau_jax.api.branch_test import branch_test
    from plateau_jax.api.check import check
    from plateau_jax.api.diagnose import diagnose
    from plateau_jax.api.heads import heads
    from plateau_jax.api.judge import judge
    from plateau_jax.api.listing import runs
    from plateau_jax.api.pool import pool
    from plateau_jax.api.search import search
    from plateau_jax.api.train import train
    from plateau_jax.devices import setup
    from plateau_jax.errors import Stopped, UsageError
    from plateau_jax.experiments.experiment import Experiment
    from plateau_jax.experiments.presets import preset
    from plateau_jax.levers.base import Lever
    from plateau_jax.loading import load
    from plateau_jax.models.base import Model
    from plateau_jax.models.tap import dot_product_attention, tap, tapped_attention
    from plateau_jax.models.transformer import Transformer
    from plateau_jax.optimizers import muon
    from plateau_jax.paper.reproduce import reproduce
    from plateau_jax.paper.two_factors import TwoFactors
    from plateau_jax.tasks.base import Task
    from plateau_jax.tasks.mqar import zoology_mqar
    from plateau_jax.training.start import Start
    from plateau_jax.verdict.metric import Metric
else:

    def __getattr__(name: str) -> Any:
        if name == "levers":
            return importlib.import_module(f"{__name__}.levers")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
