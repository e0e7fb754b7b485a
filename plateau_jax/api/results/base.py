"""A run folder as a Python object."""

from __future__ import annotations

import functools
import pathlib
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from plateau_jax.diagnosis.results import DiagnosisResult
from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.errors import UsageError, printable, unknown
from plateau_jax.report import figures, text
from plateau_jax.report.text import Summary
from plateau_jax.store.run_folder import OWN_RUN, TEST_KINDS, PathLike, RunFolder
from plateau_jax.verdict.curves import CONTROL, Curve, join_curves
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    Result,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from plateau_jax.experiments.experiment import Experiment

_Result = TypeVar("_Result")
_T = TypeVar("_T")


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
            raise UsageError(f"{self.path} has not finished. Repeat its command to resume.")
        parsed: _Result = self._folder.parse(self._result_type, self.result)
        return parsed

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """Returns one of the run's tables.

        Args:
            table: `"curves"` is `metrics.jsonl`, with a row for each evaluation of each branch.
                A test also has `"verdicts"`: a row for each arm, best first, with its `outcome`,
                `reading`, `speedup`, `low`, `high`, `p`, `p_family` and `unit`. A diagnosis has
                `"reads"` and `"heads"`, and a reproduction has `"claims"`. Default: the curves, or
                the reads or the claims of a run that has those.

        Returns:
            A pandas DataFrame.
        """
        import pandas as pd

        tables = self._tables()
        if table is not None and table not in tables:
            raise unknown("table", table, tables)
        rows = tables[table or next(iter(tables))]()
        return pd.DataFrame(rows) if isinstance(rows, list) else rows

    def plot(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws the curves, with the stuck level and the threshold.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        if self.result is not None:
            return self._plot_finished(ax, arms)
        plateau = self.config.get("plateau")
        level = plateau["levels"]["copy"] if plateau and not plateau["is_fitted"] else None
        frame = self._frame(copy_level=level, metric=self._metric)
        return figures.draw_curves(frame, choose_arms(self._curves, arms), ax=ax)

    def redraw(self) -> None:
        """Writes `report.html` and the figures again."""
        with self._folder.claim(self.config["job"]), self._folder.reading_keys():
            self._curves = self._folder.curves(repair=True)
            self._publish()

    def __repr__(self) -> str:
        summary = self._summary()
        places = [f"Run folder: {self.path}"]
        if (self.path / "report.html").exists():
            places.append(f"Figures, details and notes: {self.path / 'report.html'}")
        return "\n".join([summary.to_text(), "", *map(printable, places)])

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

    def _tables(self) -> dict[str, Callable[[], Any]]:
        """Returns what makes each table, as a DataFrame or a list of rows. The default is first."""
        return {"curves": self._curves_table}

    def _curves_table(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(join_curves(self._curves))
        frame.attrs[OWN_RUN] = str(self._folder.path)  # so that `judge` goes by this run's rules
        return frame

    def _publish(self) -> None:
        text.publish(self._folder, self._summary(), self._figures())

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _plot_finished(self, ax: Any, arms: Sequence[str] | None) -> Figure:
        raise NotImplementedError

    def _figures(self) -> dict[str, Figure]:
        return {"curves": self.plot()}

    def _frame(self, **levels: Any) -> figures.Frame:
        is_test = self.config["job"]["kind"] in TEST_KINDS
        return figures.Frame(self.config["title"], is_test, self.config["takeoff_kind"], **levels)


def levels_of(result: Result | TrainResult | DiagnosisResult) -> dict[str, Any]:
    return {
        "copy_level": result.copy_level,
        "level_is_fitted": result.level_is_fitted,
        "threshold": result.threshold,
        "metric": Metric.of(result),
    }


def choose_arms(
    items: Sequence[_T], arms: Sequence[str] | None, *, has_control: bool = True
) -> list[_T]:
    """Keeps those of these arms, and those of the control, which come first."""
    labels = [typing.cast(Any, item).arm for item in items]
    wanted = labels if arms is None else [arms] if isinstance(arms, str) else list(arms)
    if not has_control and not {*wanted} - {CONTROL}:
        raise UsageError(
            f"Name a treated arm to show. Choices: {', '.join(dict.fromkeys(labels))}."
        )
    for arm in wanted:
        if arm not in labels and arm != CONTROL:
            raise unknown("arm", arm, dict.fromkeys(labels))
    wanted = [*wanted, *labels[:has_control]]
    return [item for item, label in zip(items, labels, strict=True) if label in wanted]
