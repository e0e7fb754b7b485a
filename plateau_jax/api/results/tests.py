"""The run folders that hold verdicts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from plateau_jax.api.results.base import Run, choose_arms, levels_of
from plateau_jax.errors import UsageError, unknown
from plateau_jax.report import effects, figures, summary
from plateau_jax.report.text import Summary
from plateau_jax.report.verdicts import rank_of
from plateau_jax.store.formats import marks_of_arm, to_json
from plateau_jax.verdict.curves import NO_TEST, UPDATES
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    BranchPointsResult,
    BranchResult,
    Cause,
    PoolResult,
    Result,
    SearchResult,
    Speedup,
    Verdict,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


_SEEN_IN_CURVES = (
    *(Cause.STILL_IN_WAIT, Cause.STILL_IN_RETENTION, Cause.FIX_STAYED_ON, Cause.NEEDS_DOSE),
    *(Cause.CONFLICT, Cause.NEEDS_GOAL),
)


class Judgement(Run[Result]):
    """What `judge` returns. Its `details` are a `Result`."""

    _result_type: ClassVar[Any] = Result
    _heading = "Verdict"

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each treated arm."""
        return list(self.details.verdicts)

    @property
    def branches(self) -> list[BranchResult]:
        """How each branch ended, the controls first."""
        return _marked_branches(self.details)

    def plot_intervals(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws each arm's speed-up with its interval, as a forest plot.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        return effects.draw_intervals(self.config["title"], _with_arms(self.details, arms), ax)

    def plot_doses(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws takeoff against the dose, for arms such as `muon:lr=3e-4/1e-3/3e-3`.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        return effects.draw_doses(self.config["title"], _with_arms(self.details, arms), ax)

    def plot_pairs(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws each seed's control beside its treated branch, for a test across seeds.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        return effects.draw_pairs(self.config["title"], _with_arms(self.details, arms), ax)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        return super()._tables() | {"verdicts": lambda: _best_first(self.verdicts)}

    def _figures(self) -> dict[str, Figure]:
        drawn = super()._figures()
        if self.result is not None:
            for name, draw in effects.available(self.details).items():
                drawn[name] = draw(self.config["title"], self.details)
        return drawn

    def _summary(self) -> Summary:
        title = f"{self._heading} on {self.config['title']}"
        if self.result is None:
            return summary.summarise_unfinished(title, self._curves, "order", self._metric)
        return summary.summarise_test(title, self.details)

    def _plot_finished(self, ax: Any, arms: Sequence[str] | None) -> Figure:
        frame = self._frame(**levels_of(self.details))
        branches = choose_arms(self.details.branches, arms)
        if not self._curves:
            return figures.draw_takeoffs(frame, branches, ax)
        return figures.draw_curves(frame, choose_arms(self._curves, arms), branches, ax)


class BranchTest(Judgement):
    """What `branch_test` returns. Its `details` are a `Result`."""

    _heading = "Branch test"

    def params(
        self,
        arm: str,
        order: int | None = None,
        update: int | str | None = None,
        *,
        seed: int | None = None,
    ) -> Any:
        """Reads a branch's weights.

        Args:
            arm: The label of its arm, or `"control"`.
            order: The number of its data order.
            update: `"takeoff"`, or an update from the branch point. Both need the setting
                `test.keep_every`. Default: the branch's end.
            seed: In a test across seeds, its seed, in place of `order`.

        Returns:
            For an experiment `from_loss` that is at hand, what its `init` returns. Otherwise nested
            dictionaries of NumPy arrays.
        """
        from plateau_jax.training import sources, weights

        if order is None and seed is None:
            which = "seed" if self.details.starts else "order"
            raise UsageError(f"Say which branch of {arm}, as in params({arm!r}, {which}=1).")
        by_seed = order is None and bool(self.details.starts)
        branches = {f"{b.arm} {b.seed if by_seed else b.order}": b for b in self.branches}
        name = f"{arm} {seed if by_seed else order}"
        if name not in branches or seed not in (None, branches[name].seed):
            raise unknown("arm and seed" if by_seed else "branch", name, branches)
        arrays = weights.read(self._folder, branches[name], update)
        return sources.as_users(self._experiment, arrays)

    def probe(self, function: Callable[[Any], Any]) -> pd.DataFrame:
        """Measures something on every set of weights that the test kept.

        Those are each branch's final weights, and with the setting `test.keep_every`, its weights
        every so many updates and at its takeoff.

        Args:
            function: Takes weights as `params` returns them. It returns a number, or a dictionary.

        Returns:
            A row for each branch and update, with `arm`, `order`, `seed` and `update`, and then
            `value` or the dictionary's keys.
        """
        import pandas as pd

        from plateau_jax.training import sources, weights

        seeds = {(branch.arm, branch.order): branch.seed for branch in self.details.branches}
        kept = [
            (place, arm, order, update)
            for (arm, order), own in weights.places_of(self._folder).items()
            for update, place in own.items()
        ]
        if not kept:
            raise UsageError(f"{self.path} has no weights. Copy the run with its checkpoints.")
        kept.sort(key=lambda each: (each[0].store.folder, each[0].number))
        rows: list[dict[str, Any]] = []
        stored = weights.load_each(place for place, *_ in kept)
        for (_, arm, order, update), arrays in zip(kept, stored, strict=True):
            found = function(sources.as_users(self._experiment, arrays))
            values = found if isinstance(found, Mapping) else {"value": found}
            row = {"arm": arm, "order": order, "seed": seeds[arm, order], "update": update}
            if {*row} & {*values}:
                raise UsageError(f"The probe returns one of the keys {', '.join(row)}. Rename it.")
            rows.append(row | {name: np.asarray(value)[()] for name, value in values.items()})
        places = {branch: place for place, branch in enumerate(seeds)}
        return pd.DataFrame(sorted(rows, key=lambda r: (places[r["arm"], r["order"]], r["update"])))

    def _curves_table(self) -> pd.DataFrame:
        frame = super()._curves_table()
        point = self.details.branch_point if self.result else None
        if point and point.seed is not None:
            frame["seed"] = point.seed
        return frame


class Search(BranchTest):
    """What `search` returns. Its verdict, curves and weights are those of the winner's test."""

    _result_type = SearchResult
    _heading = "Search"
    details: SearchResult

    @property
    def winner(self) -> str:
        """The label of the arm that won the race. `verdicts[0]` says whether it held up."""
        return self.details.winner

    @property
    def ranking(self) -> list[str]:
        """Every arm's label, best first."""
        return list(self.details.ranking)

    def plot_race(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws the takeoff of each branch of the race, with a row for each arm.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        heats = choose_arms([heat for each in self.details.rounds for heat in each.heats], arms)
        shown = [arm for arm in self.ranking if any(heat.arm == arm for heat in heats)]
        return effects.draw_race(self.config["title"], self.details, shown, ax)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        def race() -> list[dict[str, Any]]:
            rounds = enumerate(self.details.rounds, 1)
            return [{"round": n} | to_json(heat) for n, each in rounds for heat in each.heats]

        return super()._tables() | {"race": race}

    def _figures(self) -> dict[str, Figure]:
        return ({"race": self.plot_race()} if self.result else {}) | super()._figures()

    def _summary(self) -> Summary:
        if self.result is None:
            return super()._summary()
        return summary.summarise_search(f"Search on {self.config['title']}", self.details)


class BranchPoints(Run[BranchPointsResult]):
    """What `branch_test` returns for several checkpoints of one run."""

    _result_type = BranchPointsResult

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each branch point and arm. Each has its `branch_at`."""
        return list(self.details.verdicts)

    @functools.cached_property
    def tests(self) -> dict[int, BranchTest]:
        """The test from each checkpoint that has begun, by the checkpoint's update."""
        folders = {at: self._folder.branch_point_test(at) for at in self.config["job"]["updates"]}
        return {at: BranchTest(f.path, self._experiment) for at, f in folders.items() if f.is_run}

    def plot(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws each arm's speed-up against the branch point.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        verdicts = choose_arms(self.verdicts, arms, has_control=False)
        return effects.draw_branch_points(self.config["title"], verdicts, ax)

    def probe(self, function: Callable[[Any], Any]) -> pd.DataFrame:
        """Does what `BranchTest.probe` does, for each test.

        Args:
            function: Takes weights, and returns a number or a dictionary.

        Returns:
            The rows of every test, each with its `branch_at`.
        """
        return self._stack(lambda test: test.probe(function))

    def _stack(self, table: Callable[[BranchTest], pd.DataFrame]) -> pd.DataFrame:
        import pandas as pd

        frames = [table(test).assign(branch_at=at) for at, test in self.tests.items()]
        return pd.concat(frames or [pd.DataFrame()], ignore_index=True)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        return {
            "curves": lambda: self._stack(BranchTest.to_frame),
            "verdicts": lambda: _best_first(self.verdicts),
        }

    def _figures(self) -> dict[str, Figure]:
        return {"branch_points": self.plot()} if self.result else {}

    def _summary(self) -> Summary:
        title = f"Branch test on {self.config['title']}"
        if self.result is None:
            return summary.summarise_unfinished(title, [], "order", self._metric)
        return summary.summarise_branch_points(title, self.details)


class LoopTest(Judgement):
    """What `branch_loop` returns. Its `details` are a `Result`."""

    _heading = "Branch test"

    @property
    def _metric(self) -> Metric:
        job = self.config["job"]
        return Metric.accuracy(None) if job["goal"] is None else Metric(job["metric"], job["goal"])


class Pooled(Run[PoolResult]):
    """What `pool` returns. Its `details` are a `PoolResult`."""

    _result_type = PoolResult

    @property
    def verdicts(self) -> list[Verdict]:
        """Those of each test in turn."""
        return [verdict for test in self.details.tests for verdict in test.verdicts]

    @property
    def branches(self) -> list[BranchResult]:
        """How each branch ended, as if one job had run each test. `details` has their folders."""
        branches = [branch for test in self.details.tests for branch in _marked_branches(test)]
        return [dataclasses.replace(branch, run=None) for branch in branches]

    def plot(self, test: int = 1, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws the curves of one test.

        Args:
            test: Its number, counted from 1.
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        result = self._test(test)
        curves = [curve for curve in self._curves if curve.records[0]["test"] == test]
        frame = figures.Frame(str(result.title), True, result.takeoff_kind, **levels_of(result))
        branches = choose_arms(result.branches, arms)
        return figures.draw_curves(frame, choose_arms(curves, arms), branches, ax)

    def plot_intervals(
        self, test: int = 1, *, ax: Any = None, arms: Sequence[str] | None = None
    ) -> Figure:
        """Draws what `Judgement.plot_intervals` does, for one test.

        Args:
            test: Its number, counted from 1.
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        result = _with_arms(self._test(test), arms)
        return effects.draw_intervals(str(result.title), result, ax)

    def plot_doses(
        self, test: int = 1, *, ax: Any = None, arms: Sequence[str] | None = None
    ) -> Figure:
        """Draws what `Judgement.plot_doses` does, for one test.

        Args:
            test: Its number, counted from 1.
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        result = _with_arms(self._test(test), arms)
        return effects.draw_doses(str(result.title), result, ax)

    def plot_pairs(
        self, test: int = 1, *, ax: Any = None, arms: Sequence[str] | None = None
    ) -> Figure:
        """Draws what `Judgement.plot_pairs` does, for one test.

        Args:
            test: Its number, counted from 1.
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        result = _with_arms(self._test(test), arms)
        return effects.draw_pairs(str(result.title), result, ax)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        def verdicts() -> list[dict[str, Any]]:
            tests = enumerate(self.details.tests, 1)
            return [row | {"test": n} for n, test in tests for row in _best_first(test.verdicts)]

        return super()._tables() | {"verdicts": verdicts}

    def _test(self, number: int) -> Result:
        numbers = range(1, len(self.details.tests) + 1)
        if number not in numbers:
            raise unknown("test", str(number), map(str, numbers))
        return self.details.tests[number - 1]

    def _summary(self) -> Summary:
        return summary.summarise_pool(f"Report on {self.config['title']}", self.details)

    def _figures(self) -> dict[str, Figure]:
        drawn = {}
        for number, test in enumerate(self.details.tests, 1):
            drawn[summary.figure_name("curves", number)] = self.plot(number)
            for name, draw in effects.available(test).items():
                drawn[summary.figure_name(name, number)] = draw(str(test.title), test)
        return drawn


def _marked_branches(test: Result) -> list[BranchResult]:
    """Adds to each branch what a table of them would not show, if it were judged in turn."""
    marks = {verdict.arm: marks_of_arm(test, verdict.arm) for verdict in test.verdicts}
    for verdict in test.verdicts:
        if verdict.cause in _SEEN_IN_CURVES or verdict.unit != UPDATES:
            marks[verdict.arm].setdefault(NO_TEST, f"it needs its curves: {verdict.reason}")
    return [dataclasses.replace(b, **marks.get(b.arm, {})) for b in test.branches]


def _with_arms(test: Result, arms: Sequence[str] | None) -> Result:
    return dataclasses.replace(test, verdicts=choose_arms(test.verdicts, arms, has_control=False))


def _best_first(verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    """Returns a flat row for each verdict."""
    rows = []
    for verdict in sorted(verdicts, key=rank_of):
        speedup = verdict.speedup or Speedup(None, None, None)
        figures = {"speedup": speedup.estimate, "low": speedup.low, "high": speedup.high}
        row = {"arm": verdict.arm, "outcome": verdict.outcome, "reading": verdict.reading}
        row = to_json(row) | {name: math.nan if v is None else v for name, v in figures.items()}
        row |= {"p": verdict.p_value, "p_family": verdict.p_family, "unit": verdict.unit}
        rows.append(row | ({} if verdict.branch_at is None else {"branch_at": verdict.branch_at}))
    return rows
