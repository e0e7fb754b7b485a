"""Calls the user's function for one branch, and watches what it reports."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from plateau_jax.analysis.curves import CONTROL, BranchId, Curve, Record, join_curves
from plateau_jax.analysis.rules import Leg, Rules
from plateau_jax.analysis.takeoff import measure_branch
from plateau_jax.errors import UsageError
from plateau_jax.loop import mistakes
from plateau_jax.loop.branch import Branch, describe
from plateau_jax.loop.protocol import Protocol
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import RunFolder


class _Enough(BaseException):
    """Leaves the user's function, past its `except Exception` and what it does after its loop."""


@dataclasses.dataclass(frozen=True)
class Runner:
    """The user's function, its test, and the claimed folder that keeps the finished branches."""

    run: Callable[[Branch], Any]
    protocol: Protocol
    folder: RunFolder

    def train(self, name: BranchId) -> None:
        """Runs one branch, and keeps it as soon as it has ended."""
        curves = self.protocol.curves

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            mistakes.check(name, curve, curves, rules.metric, is_over=is_over)
            if len(curve) == 1 and name.arm == CONTROL:
                self._require_stuck(name, curve.records[0])
            if is_over:
                self.folder.write_records(join_curves([*curves.values(), curve]))
                curves[name] = curve
                say(f"{describe(name)}: {_describe_ending(name, curve, rules)}.")

        self._call(name, look)

    def repeat(
        self, name: BranchId, earlier: Curve, *, to_its_end: bool = False, is_brief: bool = False
    ) -> Curve:
        """Runs a branch again until it differs from a curve, or has agreed by more than chance."""

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            if len(curve) == len(earlier) or not mistakes.agree(curve, earlier, rules.metric):
                raise _Enough
            if not to_its_end and mistakes.is_same_run(curve, earlier, rules.metric, is_over=False):
                raise _Enough

        return self._call(name, look, is_brief=is_brief)

    def set_aside(self, arms: Sequence[str]) -> None:
        """Takes these arms' branches out of the test, so that they are run again."""
        if not arms:
            return
        say(f"The curves of {' and '.join(arms)} are now in set_aside/, and no longer count.")
        curves = self.protocol.curves
        self.folder.set_curves_aside()
        for name in [name for name in curves if name.arm in arms]:
            del curves[name]
        self.folder.write_records(join_curves(curves.values()))

    def _require_stuck(self, name: BranchId, first: Record) -> None:
        why = self.protocol.why_not_stuck(first)
        if why and name.seed is None:
            raise UsageError(
                f"The checkpoint is not stuck: {why}. Branch from an earlier one, or check "
                "`metric` and `copy_level`."
            )
        if why:
            say(f"Passing over seed {name.seed}: {why}.")
            self.protocol.passed_over[name.seed] = why
            raise _Enough

    def _call(
        self, name: BranchId, look: Callable[[Curve, Rules, bool], None], *, is_brief: bool = False
    ) -> Curve:
        """Returns the branch's curve. `look` gets it at each evaluation, and whether it is over."""
        curve = Curve()

        def take(record: Record) -> Leg | None:
            nonlocal curve
            curve = self.protocol.extend(name, curve, record)
            rules = self.protocol.rules(name.seed, curve.records[0])
            leg = rules.next_leg(curve)
            look(curve, rules, leg is None)
            return leg

        branch = Branch(name, self.protocol.plan, take, is_brief=is_brief)
        try:
            self.run(branch)
        except _Enough:
            return curve
        except BaseException as error:
            if not isinstance(error, UsageError):
                kept = f"{len(self.protocol.curves)} finished branches are in {self.folder.path}"
                error.add_note(f"This was in {branch}. {kept}, and the same call goes on.")
            raise
        if not branch.is_finished:
            raise UsageError(
                f"Your function returned at update {branch.update:,} of {branch}, before the "
                "branch had ended. Train until `for update in branch` ends, which can take "
                f"{branch.most_updates:,} updates, and start the data again if it runs out."
            )
        return curve


def _describe_ending(name: BranchId, curve: Curve, rules: Rules) -> str:
    ending = measure_branch(name, curve, [], rules)
    if curve.diverged:
        return f"diverged by update {curve.updates[-1]:,}"
    end = f"ended with {rules.metric.name} {rules.metric.show(ending.final)}"
    if ending.takeoff is None:
        return f"no takeoff by update {ending.waited:,}, and {end}"
    return f"took off at update {ending.takeoff:,}, and {end}"
