"""The run folders of training from scratch, of a diagnosis, and of head scores."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plateau_jax.api.results.base import Run, choose_arms, levels_of
from plateau_jax.diagnosis.results import DiagnosisResult, HeadsResult, RunDiagnosis, shown_metric
from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.errors import UsageError
from plateau_jax.report import figures, heads, summary
from plateau_jax.report.calls import call_of
from plateau_jax.report.diagnosis import summarise_diagnosis, summarise_heads
from plateau_jax.report.text import Summary
from plateau_jax.store.formats import to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from plateau_jax.training.catalogue import Catalogue
    from plateau_jax.training.start import Start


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
        diagnose = call_of("diagnose", run=self.path, experiment=self.config["source"]["file"])
        return summary.summarise_training(title, self.details, str(diagnose))

    def _plot_finished(self, ax: Any, arms: Sequence[str] | None) -> Figure:
        frame = self._frame(**levels_of(self.details))
        runs = choose_arms(self.details.runs, arms)
        return figures.draw_curves(frame, choose_arms(self._curves, arms), runs, ax)


class Diagnosis(Run[DiagnosisResult]):
    """What `diagnose` returns. Its `details` are a `DiagnosisResult`."""

    _result_type = DiagnosisResult

    @property
    def diagnoses(self) -> list[dict[str, Any]]:
        """For each seed or branch, the fields of its `RunDiagnosis`."""
        return [to_json(run) for run in self.details.diagnoses]

    def plot(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws accuracy, the match and the forced lead on one time axis. Logs have only curves.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        runs, curves = choose_arms(self.details.diagnoses, arms), choose_arms(self._curves, arms)
        frame = self._frame(**levels_of(self.details) | {"metric": shown_metric(self.details)})
        if len({run.threshold for run in runs} - {None}) > 1:  # each logged run has its own levels
            frame = dataclasses.replace(frame, copy_level=None, threshold=None)
        if self.details.read or frame.metric.is_stated:
            return figures.draw_curves(frame, curves, runs, ax)
        frame = dataclasses.replace(frame, is_test=runs[0].order is not None)
        return figures.draw_reads(
            frame, curves, dataclasses.replace(self.details, diagnoses=runs), ax
        )

    def plot_parts(self, *, ax: Any = None, arms: Sequence[str] | None = None) -> Figure:
        """Draws the previous-token head, the match and the copy as they form over the checkpoints.

        Args:
            ax: Matplotlib axes to draw on. With fewer axes than panels, the first panels are drawn.
            arms: The labels of the arms to show beside the control. Default: all.

        Returns:
            The Matplotlib figure.
        """
        runs = choose_arms(self.details.diagnoses, arms)
        if not any(run.heads for run in runs):
            raise UsageError(f"{self.path} has no head scores: {runs[0].slow_half_reason}.")
        return heads.draw_parts(self.config["title"], runs, str(self.details.kind), ax)

    def plot_attention(self, *, ax: Any = None) -> Figure:
        """Draws each head's attention on one row, at the last checkpoint of one seed or branch.

        Args:
            ax: Matplotlib axes to draw on, one for each layer and head.

        Returns:
            The Matplotlib figure.
        """
        shown = self._folder.read_json("attention.json")
        if not shown:
            raise UsageError(
                f"{self.path} has no attention maps: no short enough row could be read."
            )
        return figures.draw_attention(shown, ax)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        if self.details.read or self.details.goal is not None:
            return super()._tables() | {"heads": self._heads_table}
        return {"reads": self._reads_table, "heads": self._heads_table} | super()._tables()

    def _reads_table(self) -> list[dict[str, Any]]:
        """A row for each seed or branch, kind of question and checkpoint."""
        rows = []
        for run in self.details.diagnoses:
            for kind, reads in run.reads.items():
                for checkpoint in reads.checkpoints:
                    own = {key: value for key, value in vars(checkpoint).items() if key != "layers"}
                    rows.append(_name_of(run) | {"kind": kind, "layer": reads.layer} | own)
        return rows

    def _heads_table(self) -> list[dict[str, Any]]:
        """A row for each seed or branch, checkpoint, layer and head."""
        rows = []
        for run in self.details.diagnoses:
            reads = run.reads.get(str(self.details.kind))
            layers = {each.update: each.layers for each in reads.checkpoints} if reads else {}
            for row in (row for scores in run.heads for row in scores.rows()):
                own = layers[row["update"]][row["layer"]] if row["update"] in layers else {}
                by_head = {k: v[row["head"]] if np.ndim(v) else v for k, v in own.items()}
                rows.append(_name_of(run) | row | by_head)
        return rows

    def _summary(self) -> Summary:
        return summarise_diagnosis(self.config["title"], self.details)

    def _figures(self) -> dict[str, Figure]:
        has_only_curves = self.details.read or self.details.goal is not None
        drawn = {"curves" if has_only_curves else "reads": self.plot()}
        if any(run.heads for run in self.details.diagnoses):
            drawn["parts"] = self.plot_parts()
        if (self._folder.path / "attention.json").exists():
            drawn["attention"] = self.plot_attention()
        return drawn


class Heads(Run[HeadsResult]):
    """What `heads` returns. `to_frame()` has a row for each model, layer and head."""

    _result_type = HeadsResult

    def plot_history(self, *, ax: Any = None) -> Figure:
        """Draws each head's scores over the checkpoints. `plot` draws the last by layer and head.

        Args:
            ax: Matplotlib axes to draw on, one for each score.

        Returns:
            The Matplotlib figure.
        """
        return heads.draw_history(self.config["title"], self.details.models, ax)

    def _plot_finished(self, ax: Any, arms: Sequence[str] | None) -> Figure:
        name, scores = list(self.details.models.items())[-1]
        return heads.draw_grid(name, scores, ax)

    def _tables(self) -> dict[str, Callable[[], Any]]:
        models = self.details.models.items()
        return {"heads": lambda: [{"model": n} | row for n, own in models for row in own.rows()]}

    def _figures(self) -> dict[str, Figure]:
        history = {"history": self.plot_history()} if len(self.details.models) > 1 else {}
        return {"heads": self.plot()} | history

    def _summary(self) -> Summary:
        return summarise_heads(f"Attention heads of {self.config['title']}", self.details)


def _name_of(run: RunDiagnosis) -> dict[str, Any]:
    return {"arm": run.arm, "seed": run.seed} | ({} if run.order is None else {"order": run.order})
