"""Says what to change in a user's own training code, to do what an arm does."""

import re
from collections.abc import Mapping
from typing import Any

# By lever. Each field is one of its doses.
_CHANGES = {
    "rate": "multiply the learning rate by {factor:g}",
    "weight_decay": "set the decoupled weight decay to {decay:g}, as in AdamW",
    "muon": "train the hidden matrices with pj.muon({lr:g}), or with optax.contrib.muon({lr:g}, "
    "consistent_rms=0.2), and keep your optimizer for the other weights",
    "fresh_adamw": "start a new AdamW for {leaves} weights, with a peak learning rate of {lr:g}",
    "matched_adamw": "start a new AdamW for {leaves} weights, with a peak learning rate of {lr:g}",
    "batch_size": "train on batches of {size:g}, at the same learning rate",
    "freeze": "stop updating the weights that match {leaves}",
    "reinit": "initialise the weights that match {leaves} afresh, once",
    "shrink_perturb": "set each weight, once, to {keep:g} times itself plus {fresh:g} times a "
    "freshly initialised one",
}


def describe_change(
    doses: Mapping[str, Mapping[str, Any]], summaries: Mapping[str, str], until: int | None
) -> str:
    """Takes each lever's doses and the start of its docstring, by the lever's name."""
    changes = [
        _describe(
            name,
            {key: v for key, v in own.items() if (key, v) != ("until", until)},
            summaries[name],
        )
        for name, own in doses.items()
    ]
    sentence = f"At the stuck checkpoint, {'; and '.join(changes)}."
    if {*doses} <= {"reinit", "shrink_perturb", "swap_half", "nudge"}:
        return sentence
    return (
        f"{sentence} Undo that at "
        f"takeoff{f', or after {until:,} updates if that is sooner' if until else ''}."
    )


def _describe(name: str, doses: Mapping[str, Any], summary: str) -> str:
    template = _CHANGES.get(name)
    if template and {*re.findall(r"{(\w+)", template)} <= {*doses}:
        return template.format(**doses)
    stated = ", ".join(f"{key}={v!r}" for key, v in doses.items() if key not in ("rule", "lr"))
    if name == "optax" and doses.get("is_function"):
        return (
            "switch to the optimizer that your function returns, with your schedule scaled to a "
            f"peak of {doses['lr']:g}. "
            "Keep your clipping, and add no weight decay of your own"
        )
    if name == "optax":
        return (
            f"switch to a new {doses['rule']}({', '.join(filter(None, ['learning_rate', stated]))})"
            f", with your schedule scaled to a peak of {doses['lr']:g}. Keep your clipping"
            + " and weight decay"
            * ("weight_decay" not in stated)
        )
    stated = ", ".join(f"{key}={value}" for key, value in doses.items() if value is not None)
    with_doses = f", with {stated}" if stated else ""
    return f"do what {name} does{with_doses}: {' '.join(summary.split())}".rstrip(".: ")
