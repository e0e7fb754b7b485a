"""Finished tests that share a checkpoint and their settings, judged as one.

An arm always stands against the controls that ran in its own jobs. Another job's controls of the
same orders round differently, and carry none of its measures.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.analysis.curves import CONTROL, Curve, split_curves
from plateau_jax.analysis.referee import Referee, shortfall
from plateau_jax.analysis.rules import Branching, Evaluation, Phases
from plateau_jax.analysis.start import UNKNOWN, as_known, off_plateau
from plateau_jax.analysis.verdict import Verdict, family_p

_Json = Mapping[str, Any]
# These say what a job ran, where it began or how it was laid out, and not what a branch does.
_UNSHARED = ("arms", "orders", "checkpoint", "first_update", "file", "levers", "preset")
_UNSHARED_SETTINGS = ("baseline.", "plateau.", "test.usual_wait", "tile_width")


class Part(NamedTuple):
    """One finished test."""

    run: str
    config: _Json
    result: _Json
    curves: Mapping[tuple[str, int], Curve]

    def terms(self, beside: "Part") -> dict[str, Any]:
        """What must be equal for it to pool with that one."""
        job, start = self.config["job"], self.result["branch_point"]
        terms = {"the checkpoint": start["checksum"][:10], "its update": start["update"]}
        terms |= {
            name: value
            for name, value in job.items()
            if name not in _UNSHARED and not name.startswith(_UNSHARED_SETTINGS)
        }
        if self.config["source"]["task"]:  # format 1 may hold a hash of code that was all ours
            terms.pop("code", None)
        terms["the threshold"] = self.result["threshold"]
        if job["test.stop"] == "decided":  # its branches were cut short by what its orders showed
            terms["under --stop=decided, the list of orders"] = job["orders"]
        for arm in (arm for arm in job["arms"] if arm in beside.config["job"]["arms"]):
            terms[f"the dose of {arm}"] = self.result["doses"][arm]
            terms[f"the code of {arm}"] = job.get("levers", {}).get(arm)
        return terms

    def spelled_like(self, others: Sequence["Part"]) -> "Part":
        """With each arm under the label that they gave the same doses, as `muon:lr=3e-4` may be."""
        theirs = [pair for other in others[::-1] for pair in other.result["doses"].items()]
        names = {
            arm: label
            for arm, doses in self.result["doses"].items()
            for label, same in theirs
            if same == doses
        }

        def relabel(lines: Any) -> list[Any]:
            return [line | {"arm": names.get(line["arm"], line["arm"])} for line in lines]

        def rekey(by_arm: _Json) -> dict[str, Any]:
            return {names.get(arm, arm): value for arm, value in by_arm.items()}

        job = self.config["job"]
        job = job | {"arms": [names.get(a, a) for a in job["arms"]]}
        job["levers"] = rekey(job.get("levers", {}))
        arms = {
            arm: said | {"notes": [n.replace(arm, names.get(arm, arm)) for n in said["notes"]]}
            for arm, said in self.result["arms"].items()
        }
        result = {"arms": rekey(arms), "doses": rekey(self.result["doses"])}
        lines = {name: relabel(self.result[name]) for name in ("branches", "checks")}
        curves = split_curves(r for c in self.curves.values() for r in relabel(c.records))
        return Part(
            self.run, {**self.config, "job": job}, {**self.result, **result, **lines}, curves
        )


@dataclasses.dataclass(frozen=True)
class Pool:
    """Where parts repeat an arm's order, the first counts."""

    parts: Sequence[Part]

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(a for part in self.parts for a in part.config["job"]["arms"]))

    def sources(self, arm: str) -> dict[int, Part]:
        """The part that each of the arm's orders is taken from."""
        held = {n: part for part in self.parts[::-1] for label, n in part.curves if label == arm}
        return dict(sorted(held.items()))

    def duplicates(self) -> Iterator[dict[str, Any]]:
        for arm in self.arms:
            sources = self.sources(arm)
            for part in self.parts:
                if again := [n for a, n in part.curves if a == arm and sources[n] is not part]:
                    yield {"run": part.run, "arm": arm, "orders": again}

    def branches(self) -> list[tuple[dict[str, Any], Curve]]:
        """The endings that count, the controls first. Controls that ended alike are given once."""
        found: dict[Any, tuple[dict[str, Any], Curve]] = {}
        for arm in self.arms:
            for order, part in self.sources(arm).items():
                for ending in part.result["branches"]:
                    if ending["arm"] in (CONTROL, arm) and ending["order"] == order:
                        pair = ending | {"run": part.run}, part.curves[ending["arm"], order]
                        found.setdefault(tuple(ending.values()), pair)
        labels = [CONTROL, *self.arms]
        return sorted(found.values(), key=lambda b: (labels.index(b[0]["arm"]), b[0]["order"]))

    def checks(self, arm: str) -> list[dict[str, Any]]:
        """Those of the first part in which the arm was not delivered, else of the first."""
        parts = self.sources(arm).values()
        each = [[line for line in p.result["checks"] if line["arm"] == arm] for p in parts]
        return next(filter(shortfall, each), each[0])

    def verdict(self, arm: str) -> Verdict:
        sources, first = self.sources(arm), self.parts[0].result
        reruns = [
            label
            for label in self.arms
            if self.record(label)["is_rerun"] and sources.keys() <= self.sources(label).keys()
        ]
        curves = {CONTROL: [part.curves[CONTROL, order] for order, part in sources.items()]}
        for label in (arm, *reruns):
            curves[label] = [self.sources(label)[order].curves[label, order] for order in sources]
        phases = Phases(first["threshold"], *self._rules())
        is_fitted = first["level_is_fitted"]
        states = [
            as_known(part.result["branch_point"]["state"], level_is_fitted=is_fitted)
            for part in self.parts
        ]
        referee = Referee(
            phases,
            curves,
            lambda *_: shortfall(self.checks(arm)),
            reruns,
            start=next(filter(off_plateau, states), UNKNOWN if UNKNOWN in states else states[0]),
            accumulates=first.get("accumulates", 1),
            has_one_order=any(part.result.get("has_one_order") for part in self.parts),
        )
        verdict = referee.verdict(arm)
        return dataclasses.replace(
            verdict,
            p_family=family_p(verdict.p_value, len(self.arms)),
            notes=(*self.record(arm)["notes"], *verdict.notes),
        )

    def record(self, arm: str) -> _Json:
        """What the arm's first part says of it, with the notes that hold in every part."""
        first, *rest = (part.result["arms"][arm] for part in self.sources(arm).values())
        notes = [note for note in first["notes"] if all(note in each["notes"] for each in rest)]
        return {**first, "notes": notes}

    def _rules(self) -> tuple[Evaluation, Branching]:
        def under(prefix: str) -> dict[str, Any]:
            job = self.parts[0].config["job"]
            return {k.removeprefix(prefix): v for k, v in job.items() if k.startswith(prefix)}

        return Evaluation(**under("evaluation.")), Branching(**under("test."))
