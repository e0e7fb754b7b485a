"""Writes a run folder, and opens one as a Python object. Only its weights need JAX."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from plateau_jax.diagnosis.results import DiagnosisResult, shown_metric
from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.errors import UsageError, printable, unknown
from plateau_jax.report import effects, figures, summary, text
from plateau_jax.report.diagnosis import summarise_diagnosis
from plateau_jax.report.text import Summary
from plateau_jax.store.formats import marks_of_arm, to_json
from plateau_jax.store.run_folder import OWN_RUN, TEST_KINDS, PathLike, RunFolder
from plateau_jax.verdict.curves import NO_TEST, UPDATES, Curve, join_curves
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import BranchResult, Cause, PoolResult, Result, Verdict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from plateau_jax.experiments.experiment import Experiment
    from plateau_jax.training.catalogue import Catalogue
    from plateau_jax.training.start import Start

_Result = TypeVar("_Result")
_SEEN_IN_CURVES = (
    *(Cause.STILL_IN_WAIT, Cause.STILL_IN_RETENTION, Cause.FIX_STAYED_ON, Cause.NEEDS_DOSE),
    *(Cause.CONFLICT, Cause.NEEDS_GOAL),
)


def publish(folder: RunFolder, result: dict[str, Any], curves: Sequence[Curve]) -> None:
    """Writes the figures and the page of a result that is about to be stored."""
    publish_as(RUN_TYPES[folder.kind], folder, result, curves)


def publish_as(
    kind: type[Run[Any]], folder: RunFolder, result: dict[str, Any], curves: Sequence[Curve]
) -> None:
    run = kind(folder.path)
    run.result, run._curves = result, list(curves)
    run._publish()


class Run(Generic[_Result]):
    """A run folder, finished or not. It prints as its report, and a notebook shows its page.

    Attributes:
        path: The folder.
        config: `config.json`, as a dictionary.
        result: `result.json`, as a dictionary. None until the run has finished.
    """

    _result_type: ClassVar[Any]

    def __init__(self, path: PathLike, experiment: Experiment | None = None) -> None:
        self._experiment = experiment  # a folder cannot rebuild one that was defined in Python
        self._folder = RunFolder(pathlib.Path(path).expanduser().absolute())
        self.path = pathlib.Path(path)
        self.config = self._folder.require_config()
        self.result: dict[str, Any] | None = self._folder.read_json("result.json")

    @functools.cached_property
    def details(self) -> _Result:
        """The whole result as typed objects, with the same names as in `result.json`."""
        if self.result is None:
            raise UsageError(f"{self.path} has not finished. Repeat its command to go on.")
        parsed: _Result = self._folder.parse(self._result_type, self.result)
        return parsed

    def to_frame(self) -> pd.DataFrame:
        """Reads the curves.

        Returns:
            `metrics.jsonl`, with a row for each evaluation of each branch.
        """
        import pandas as pd

        frame = pd.DataFrame(join_curves(self._curves))
        frame.attrs[OWN_RUN] = str(self._folder.path)  # so that `judge` goes by this run's rules
        return frame

    def plot(self) -> Figure:
        """Draws the curves, with the copy level and the threshold.

        Returns:
            A Matplotlib figure.
        """
        if self.result is not None:
            return self._plot_finished()
        plateau = self.config.get("plateau")
        level = plateau["levels"]["copy"] if plateau and not plateau["is_fitted"] else None
        return figures.draw_curves(self._frame(copy_level=level, metric=self._metric), self._curves)

    def redraw(self) -> None:
        """Writes `report.html` and the figures again."""
        with self._folder.claim(self.config["job"]), self._folder.reading_keys():
            self._curves = self._folder.curves(repair=True)
            self._publish()

    def __repr__(self) -> str:
        places = [f"Run folder: {self.path}"]
        places += [f"Figure: {path}" for path in sorted(self.path.glob("figures/*.png"))]
        return "\n".join([self._summary().to_text(), "", *map(printable, places)])

    def _repr_html_(self) -> str:
        return text.fragment(self._summary(), self._figures())

    @functools.cached_property
    def _curves(self) -> list[Curve]:
        return self._folder.curves()

    @property
    def _metric(self) -> Metric:
        """The metric of a run that has no result yet."""
        stated = self.config.get("plateau", {}).get("stated")
        return self._folder.parse(Metric, stated) if stated else Metric.accuracy(None)

    def _publish(self) -> None:
        text.publish(self._folder, self._summary(), self._figures())

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _plot_finished(self) -> Figure:
        raise NotImplementedError

    def _figures(self) -> dict[str, Figure]:
        return {"curves": self.plot()}

    def _frame(self, **levels: Any) -> figures.Frame:
        is_test = self.config["job"]["kind"] in TEST_KINDS
        return figures.Frame(self.config["title"], is_test, self.config["takeoff_kind"], **levels)


class Judgement(Run[Result]):
    """What `judge` returns. Its `details` are a `Result`."""

    _result_type = Result
    _heading = "Verdict"

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each treated arm."""
        return list(self.details.verdicts)

    @property
    def branches(self) -> list[BranchResult]:
        """How each branch ended, the controls first."""
        return _marked_branches(self.details)

    def plot_intervals(self) -> Figure:
        """Draws each arm's speed-up with its interval, as a forest plot.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_intervals(self.config["title"], self.details)

    def plot_doses(self) -> Figure:
        """Draws takeoff against the dose, for arms such as `muon:lr=3e-4/1e-3/3e-3`.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_doses(self.config["title"], self.details)

    def plot_pairs(self) -> Figure:
        """Draws each seed's control beside its treated branch, for a test across seeds.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_pairs(self.config["title"], self.details)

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

    def _plot_finished(self) -> Figure:
        frame = self._frame(**_levels(self.details))
        if not self._curves:
            return figures.draw_takeoffs(frame, self.details.branches)
        return figures.draw_curves(frame, self._curves, self.details.branches)


class BranchTest(Judgement):
    """What `branch_test` returns. Its `details` are a `Result`."""

    _heading = "Branch test"

    def to_frame(self) -> pd.DataFrame:
        """Reads the curves.

        Returns:
            `metrics.jsonl`, with a row for each evaluation of each branch, and its `seed` if known.
        """
        frame = super().to_frame()
        point = self.details.branch_point if self.result else None
        if point and point.seed is not None:
            frame["seed"] = point.seed
        return frame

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
        arrays = weights.read(self._folder, list(branches).index(name), branches[name], update)
        return sources.as_users(self._experiment, arrays)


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

    def plot(self, test: int = 1) -> Figure:
        """Draws the curves of one test.

        Args:
            test: Its number, counted from 1.

        Returns:
            A Matplotlib figure.
        """
        result = self._test(test)
        curves = [curve for curve in self._curves if curve.records[0]["test"] == test]
        frame = figures.Frame(str(result.title), True, result.takeoff_kind, **_levels(result))
        return figures.draw_curves(frame, curves, result.branches)

    def plot_intervals(self, test: int = 1) -> Figure:
        """Draws what `Judgement.plot_intervals` does, for one test.

        Args:
            test: Its number, counted from 1.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_intervals(str(self._test(test).title), self._test(test))

    def plot_doses(self, test: int = 1) -> Figure:
        """Draws what `Judgement.plot_doses` does, for one test.

        Args:
            test: Its number, counted from 1.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_doses(str(self._test(test).title), self._test(test))

    def plot_pairs(self, test: int = 1) -> Figure:
        """Draws what `Judgement.plot_pairs` does, for one test.

        Args:
            test: Its number, counted from 1.

        Returns:
            A Matplotlib figure.
        """
        return effects.draw_pairs(str(self._test(test).title), self._test(test))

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


class TrainRun(Run[TrainResult]):
    """What `train` returns. Its `details` are a `TrainResult`."""

    _result_type = TrainResult

    @property
    def runs(self) -> list[dict[str, Any]]:
        """For each arm and seed, the fields of its `SeedResult`."""
        return [to_json(run) for run in self.details.runs]

    def plateau_checkpoint(self, seed: int | None = None) -> Start:
        """Chooses a checkpoint on the plateau, as near `baseline.branch_at` as there is one.

        Args:
            seed: The seed to take it from. Default: any.

        Returns:
            The checkpoint, with the reason for it.

        Raises:
            UsageError: If none is on the plateau.
        """
        return self._catalogue().pick(seed)

    def checkpoint(self, seed: int, update: int) -> Start:
        """Finds one checkpoint, whether it is on the plateau or not.

        Args:
            seed: Its seed.
            update: The update at which it was saved.

        Returns:
            The checkpoint, with its state.
        """
        return self._catalogue().pick(seed, update)

    def _catalogue(self) -> Catalogue:
        from plateau_jax.training.catalogue import Catalogue

        return Catalogue(self._folder.path, self._experiment)

    def _summary(self) -> Summary:
        title = f"Training on {self.config['title']}"
        if self.result is None:
            return summary.summarise_unfinished(title, self._curves, "seed", self._metric)
        return summary.summarise_training(title, self.details)

    def _plot_finished(self) -> Figure:
        frame = self._frame(**_levels(self.details))
        return figures.draw_curves(frame, self._curves, self.details.runs)


class Diagnosis(Run[DiagnosisResult]):
    """What `diagnose` returns. Its `details` are a `DiagnosisResult`."""

    _result_type = DiagnosisResult

    @property
    def diagnoses(self) -> list[dict[str, Any]]:
        """For each seed or branch, the fields of its `RunDiagnosis`."""
        return [to_json(run) for run in self.details.diagnoses]

    def to_frame(self) -> pd.DataFrame:
        """Tabulates the reads.

        Returns:
            A row for each seed or branch, kind of question and checkpoint. A diagnosis of logs has
            no reads, and gives the curves as they were read.
        """
        import pandas as pd

        if self.details.read or self.details.goal is not None:
            return super().to_frame()
        rows = []
        for run in self.details.diagnoses:
            name = {"arm": run.arm, "seed": run.seed}
            name |= {} if run.order is None else {"order": run.order}
            for kind, reads in run.reads.items():
                where = name | {"kind": kind, "layer": reads.layer}
                rows += [where | vars(checkpoint) for checkpoint in reads.checkpoints]
        return pd.DataFrame(rows).drop(columns="layers", errors="ignore")

    def plot(self) -> Figure:
        """Draws accuracy, the match and the forced lead on one time axis. Logs have only curves.

        Returns:
            A Matplotlib figure.
        """
        runs = self.details.diagnoses
        frame = self._frame(**_levels(self.details) | {"metric": shown_metric(self.details)})
        if len({run.threshold for run in runs} - {None}) > 1:  # each logged run has its own levels
            frame = dataclasses.replace(frame, copy_level=None, threshold=None)
        if self.details.read or frame.metric.is_stated:
            return figures.draw_curves(frame, self._curves, runs)
        frame = dataclasses.replace(frame, is_test=runs[0].order is not None)
        return figures.draw_reads(frame, self._curves, self.details)

    def plot_attention(self) -> Figure:
        """Draws each head's attention on one row, at the last checkpoint of one seed or branch.

        Returns:
            A Matplotlib figure.
        """
        shown = self._folder.read_json("attention.json")
        if not shown:
            raise UsageError(
                f"{self.path} has no attention maps: no short enough row could be read."
            )
        return figures.draw_attention(shown)

    def _summary(self) -> Summary:
        return summarise_diagnosis(self.config["title"], self.details)

    def _figures(self) -> dict[str, Figure]:
        has_only_curves = self.details.read or self.details.goal is not None
        drawn = {"curves" if has_only_curves else "reads": self.plot()}
        if (self._folder.path / "attention.json").exists():
            drawn["attention"] = self.plot_attention()
        return drawn


# By the `kind` in a folder's job.
RUN_TYPES: dict[str, type[Run[Any]]] = {
    "train": TrainRun,
    "branch_test": BranchTest,
    "branch_loop": LoopTest,
    "judge": Judgement,
    "report": Pooled,
    "diagnose": Diagnosis,
}


def _levels(result: Result | TrainResult | DiagnosisResult) -> dict[str, Any]:
    return {
        "copy_level": result.copy_level,
        "level_is_fitted": result.level_is_fitted,
        "threshold": result.threshold,
        "metric": Metric.of(result),
    }


def _marked_branches(test: Result) -> list[BranchResult]:
    """Adds to each branch what a table of them would not show, if it were judged in turn."""
    marks = {verdict.arm: marks_of_arm(test, verdict.arm) for verdict in test.verdicts}
    for verdict in test.verdicts:
        if verdict.cause in _SEEN_IN_CURVES or verdict.unit != UPDATES:
            marks[verdict.arm].setdefault(NO_TEST, f"it needs its curves: {verdict.reason}")
    return [dataclasses.replace(b, **marks.get(b.arm, {})) for b in test.branches]
