"""Fills in what earlier releases did not store. Their verdicts are left as they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from plateau_jax.diagnosis.states import trusted_state
from plateau_jax.verdict.looks import least_certain
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import Origin, Result
from plateau_jax.verdict.rules import Rules

_ORIGINS = {"branch_test": Origin.ENGINE, "branch_loop": Origin.LOOP, "judge": Origin.LOGS}
_RULES = ("hold", "every", "cap", "retention", "retention_floor", "worthwhile")


def with_rules(result: Result, config: Mapping[str, Any]) -> Result:
    """Returns a test's result with its `rules`. Up to release 0.2.0, only its job had them."""
    if result.rules:
        return result
    job = {
        name.removeprefix("test.").removeprefix("evaluation."): v
        for name, v in config["job"].items()
    }
    metric = dataclasses.replace(Metric.of(result), own_threshold=job.get("threshold"))
    stated: dict[str, Any] = {"retention_floor": metric.usual_floor}
    stated |= {name: job[name] for name in _RULES if job.get(name) is not None}
    rules = Rules(
        metric,
        **stated,
        stops_when_decided=job.get("stop") == "decided",
    )
    points = [result.branch_point, *(start.point for start in result.starts or ())]
    states = [trusted_state(p.state, level_is_fitted=result.level_is_fitted) for p in points if p]
    # A loop that repeated itself had been refused unless its fixes went off.
    repeats = config.get("history", {}).get("repeats")
    return dataclasses.replace(
        result,
        arms={
            arm: dataclasses.replace(info, rerun_shows_dose=repeats)
            for arm, info in result.arms.items()
        },
        rules=rules,
        origin=_ORIGINS[job["kind"]],
        start=least_certain(states),
    )
