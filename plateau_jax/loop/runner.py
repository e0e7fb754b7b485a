"""Calls the user's function for one branch, and watches what it reports."""

import dataclasses
from collections.abc import Callable
from typing import Any

from plateau_jax.errors import UsageError
from plateau_jax.loop import mistakes
from plateau_jax.loop.branch import Branch, Enough, describe
from plateau_jax.loop.ranks import Ranks
from plateau_jax.loop.sharing import SharedTest
from plateau_jax.report.progress import say
from plateau_jax.verdict.branch import measure_branch
from plateau_jax.verdict.curves import CONTROL, BranchId, Curve, Record
from plateau_jax.verdict.legs import Leg, next_leg
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.validity import varies


@dataclasses.dataclass
class Runner:
    """The user's function, and the test that it serves."""

    run: Callable[[Branch], Any]
    test: SharedTest
    ranks: Ranks
    acts_once: bool = False  # whether the latest branch asked `is_on` with once=True

    def train(self, name: BranchId) -> None:
        """Runs one branch, and keeps it as soon as it has ended."""
        protocol = self.test.protocol

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            if not is_over:
                mistakes.check(name, curve, protocol.curves, rules.metric, is_over=False)
                if len(curve) == 1:
                    self._require_stuck(name, curve.records[0])
                return
            with self.test.locked():
                mistakes.check(name, curve, protocol.curves, rules.metric, is_over=True)
                protocol.curves[name] = curve
                self.test.write_curves()
            say(f"{describe(name)}: {_describe_ending(name, curve, rules)}.")

        self._call(name, look)

    def repeat(
        self,
        name: BranchId,
        earlier: Curve,
        *,
        to_its_end: bool = False,
        off_at: float | None = None,
    ) -> Curve:
        """Runs a branch again until it differs from a curve, or its loss has moved alike."""

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            if len(curve) == len(earlier) or not mistakes.agree(curve, earlier, rules.metric):
                raise Enough
            if not to_its_end and varies(curve, ["loss"]):
                raise Enough

        return self._call(name, look, off_at=off_at)

    def _require_stuck(self, name: BranchId, first: Record) -> None:
        protocol = self.test.protocol
        why = protocol.why_not_stuck(first)
        if why and name.seed is None:
            raise UsageError(
                f"The checkpoint is not stuck: {why}. Branch from an earlier one, or check "
                "`metric` and `copy_level`."
            )
        if why:
            say(f"Passing over seed {name.seed}: {why}.")
            with self.test.locked():
                self.test.record(passed_over={**protocol.history.passed_over, str(name.seed): why})
            raise Enough

    def _call(
        self,
        name: BranchId,
        look: Callable[[Curve, Rules, bool], None],
        *,
        off_at: float | None = None,
    ) -> Curve:
        """Returns the branch's curve. `look` gets it at each evaluation, and whether it is over."""
        protocol = self.test.protocol
        curve = Curve()

        def take(record: Record) -> Leg | None:
            nonlocal curve
            curve = protocol.extend(name, curve, record)
            rules = protocol.rules(name.seed, curve.records[0])
            leg = next_leg(curve, rules, name.arm == CONTROL)
            try:
                look(curve, rules, leg is None)
            except Enough:
                self.ranks.send("enough")
                raise
            self.ranks.send("leg", leg)
            return leg

        branch = Branch(name, protocol.plan, take, off_at=off_at)
        self.ranks.send("run", [name, off_at])
        try:
            self.run(branch)
        except Enough:
            return curve
        except BaseException as error:
            if not isinstance(error, UsageError):
                kept = f"{len(protocol.curves)} finished branches are in {self.test.folder.path}"
                error.add_note(f"This was in {branch}. {kept}, and the same call resumes.")
            raise
        finally:
            self.acts_once = branch._acts_once
        if not branch.is_finished:
            raise UsageError(
                f"Your function returned at update {branch.update:,} of {branch}, before the "
                "branch had ended. Train until `for update in branch` ends, which can take "
                f"{branch.most_updates:,} updates, and start the data again if it runs out."
            )
        return curve


def _describe_ending(name: BranchId, curve: Curve, rules: Rules) -> str:
    ending = measure_branch(name, curve, rules)
    if curve.diverged:
        return f"diverged by update {curve.updates[-1]:,}"
    end = f"ended with {rules.metric.name} {rules.metric.show(ending.final)}"
    if ending.takeoff is None:
        return f"no takeoff by update {ending.waited:,}, and {end}"
    return f"took off at update {ending.takeoff:,}, and {end}"
