"""Run folders as Python objects. Opening one needs no JAX until its weights are asked for."""

from __future__ import annotations

import functools
import pathlib
from typing import TYPE_CHECKING, Any

from plateau_jax.analysis.curves import Record, split_curves
from plateau_jax.analysis.endings import BranchResult
from plateau_jax.analysis.marks import marks_by_arm, with_marks
from plateau_jax.analysis.verdict import Verdict
from plateau_jax.errors import Damaged, UsageError, printable, unknown
from plateau_jax.paper import evidence, figures, post
from plateau_jax.paper.post import summarise_campaign
from plateau_jax.report import figure, page, read_figures
from plateau_jax.report.diagnosis import summarise_diagnosis
from plateau_jax.report.summary import summarise, summarise_pool
from plateau_jax.report.text import Summary
from plateau_jax.store.run_folder import OWN_RUN, PathLike, RunFolder, without_home

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from plateau_jax.commands.catalogue import Catalogue, Checkpoint
    from plateau_jax.experiment import Experiment


class Run:
    """A run folder, finished or not.

    Attributes:
        path: The folder.
        config: `config.json`.
        result: `result.json`, or None until the run has finished.
    """

    def __init__(self, path: PathLike, experiment: Experiment | None = None) -> None:
        self._experiment = experiment  # a folder cannot rebuild one that was defined in Python
        self._folder = RunFolder(pathlib.Path(path).expanduser().absolute())
        self.path = pathlib.Path(path)
        self.config = self._folder.require_config()
        self.result = self._folder.result()

    @functools.cached_property
    def _records(self) -> list[Record]:
        return self._folder.records()

    def to_frame(self) -> pd.DataFrame:
        """`metrics.jsonl`: one row for each evaluation of each branch."""
        import pandas as pd

        frame = pd.DataFrame(self._records)
        frame.attrs[OWN_RUN] = str(self._folder.path)  # so that `judge` goes by this run's rules
        return frame

    def plot(self) -> Figure:
        """The curves, with the copy level and the threshold drawn in."""
        return figure.draw(self.config, list(split_curves(self._records).values()), self.result)

    def redraw(self) -> None:
        """Writes `report.html` and the figures again."""
        with self._folder.claim(self.config["job"]):
            try:
                self._folder.mend_records()
                self._publish()
            except KeyError as error:
                raise Damaged(
                    f"{self.path} is damaged: its files have no {error}. Copy it again."
                ) from error

    def _publish(self) -> None:
        page.publish(self._folder, self._summary(), self._figures())

    def __repr__(self) -> str:
        drawn = [f"Figure: {path}" for path in sorted(self.path.glob("figures/*.png"))]
        places = map(printable, [f"Run folder: {self.path}", *drawn])
        return "\n".join([self._summary().to_text(), "", *places])

    def _repr_html_(self) -> str:
        return page.fragment(self._summary(), self._figures())

    def _summary(self) -> Summary:
        return summarise(self.config, [] if self.result else self._records, self.result)

    def _figures(self) -> dict[str, Figure]:
        return {"curves": self.plot()}

    def _finished(self) -> dict[str, Any]:
        if self.result is None:
            raise UsageError(f"{self.path} has not finished. Repeat its command to go on.")
        return self.result


class Judgement(Run):
    """What `judge` returns."""

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each treated arm."""
        return [Verdict.from_json(verdict) for verdict in self._listed("verdicts")]

    @property
    def branches(self) -> list[BranchResult]:
        """How each branch ended, the controls first."""
        branches = []
        for test in self._finished().get("tests", [self._finished()]):
            marks = marks_by_arm(test)
            for branch in test["branches"]:
                fields = {name: value for name, value in branch.items() if name != "run"}
                branches.append(BranchResult(**fields | marks.get(branch["arm"], {})))
        return branches

    def _listed(self, name: str) -> list[dict[str, Any]]:
        return list(self._finished()[name])


class BranchTest(Judgement):
    """What `branch_test` returns."""

    def params(self, arm: str, order: int) -> dict[str, Any]:
        """A branch's final weights, as nested dictionaries of NumPy arrays."""
        from plateau_jax.engine import checkpoints

        names = [(branch.arm, branch.order) for branch in self.branches]
        if (arm, order) not in names:
            raise unknown("branch", f"{arm} {order}", (f"{a} {o}" for a, o in names))
        store = checkpoints.Store(self._folder.final_weights)
        if not store.updates():
            raise UsageError(f"{store.folder} is missing. Copy the run with its checkpoints.")
        arrays, _ = store.restore(store.updates()[-1])
        return dict(checkpoints.select(arrays["params"], names.index((arm, order))))


class Pooled(Judgement):
    """What `pool` returns. `verdicts` and `branches` list those of each test in turn."""

    def plot(self, test: int = 1) -> Figure:
        """The curves of one test, counted from 1."""
        if not 1 <= test <= len(tests := self._finished()["tests"]):
            raise unknown("test", str(test), (str(n + 1) for n in range(len(tests))))
        records = (record for record in self._records if record["test"] == test)
        shown = tests[test - 1] | {"job": {"kind": "branch_test"}}
        return figure.draw(shown, list(split_curves(records, "run").values()), shown)

    def _listed(self, name: str) -> list[dict[str, Any]]:
        entries = (entry for test in self._finished()["tests"] for entry in test[name])
        return [{key: value for key, value in e.items() if key != "run"} for e in entries]

    def _summary(self) -> Summary:
        return summarise_pool(self.config, self._finished())

    def _figures(self) -> dict[str, Figure]:
        sections = enumerate(self._summary().sections, 1)
        return {section.figures[0]: self.plot(number) for number, section in sections}


class TrainRun(Run):
    """What `train` returns."""

    @property
    def runs(self) -> list[dict[str, Any]]:
        """For each arm and seed: where its loss went flat, its plateau's start, and its takeoff."""
        return list(self._finished()["runs"])

    def plateau_checkpoint(self, seed: int | None = None) -> Checkpoint:
        """A checkpoint on the plateau, of this seed or of any, with the reason for it."""
        return self._catalogue().pick(seed)

    def checkpoint(self, seed: int, update: int) -> Checkpoint:
        """The checkpoint of this seed and update, on the plateau or not."""
        return self._catalogue().pick(seed, update)

    def _catalogue(self) -> Catalogue:
        from plateau_jax.commands.catalogue import Catalogue

        return Catalogue(self._folder.path, self._experiment)


class Diagnosis(Run):
    """What `diagnose` returns."""

    @property
    def diagnoses(self) -> list[dict[str, Any]]:
        """For each seed or branch: its `state` and `slow_half`, and the `reads` behind them."""
        return list(self._finished()["diagnoses"])

    def to_frame(self) -> pd.DataFrame:
        """The reads: a row for each seed or branch, kind of question and checkpoint.

        A diagnosis of logs has none, and gives the curves as they were read.
        """
        import pandas as pd

        if "read" in self._finished():
            return super().to_frame()
        return pd.DataFrame(
            {name: diagnosis[name] for name in ("arm", "seed", "order") if name in diagnosis}
            | {"kind": kind, "layer": reads["layer"]}
            | {name: value for name, value in checkpoint.items() if name != "layers"}
            for diagnosis in self.diagnoses
            for kind, reads in diagnosis["reads"].items()
            for checkpoint in reads["checkpoints"]
        )

    def plot(self) -> Figure:
        """Accuracy, the match and the forced lead on one time axis."""
        if "read" in self._finished():  # logs have no checkpoints to read
            return super().plot()
        return read_figures.draw_reads(self.config, self._records, self._finished())

    def plot_attention(self) -> Figure:
        """Each head's attention on one row, at the last checkpoint of one seed or branch."""
        if shown := self._folder.read_json("attention.json"):
            return read_figures.draw_attention(shown)
        raise UsageError(f"{self.path} has no attention maps: no short enough row could be read.")

    def _summary(self) -> Summary:
        return summarise_diagnosis(self.config, self._finished())

    def _figures(self) -> dict[str, Figure]:
        has_maps = (self._folder.path / "attention.json").exists()
        name = "curves" if "read" in self._finished() else "reads"
        return {name: self.plot()} | ({"attention": self.plot_attention()} if has_maps else {})


class Reproduction(Run):
    """What `reproduce` returns."""

    @property
    def claims(self) -> list[dict[str, Any]]:
        """For each: its `study`, `claim`, the `published` figure, `ours`, and the `outcome`."""
        if stored := self._folder.read_json("claims.json"):
            return list(stored["claims"])
        return post.decide(self._digests, self.config["job"]["preset"])

    def to_frame(self) -> pd.DataFrame:
        """The claims, a row each."""
        import pandas as pd

        return pd.DataFrame(self.claims)

    def plot(self, name: str = "lottery") -> Figure:
        """Our version of one of the post's figures."""
        if name not in (available := figures.available(self._digests)):
            raise unknown("figure for the jobs that have run,", name, available)
        return figures.draw(name, self._digests)

    @functools.cached_property
    def _digests(self) -> dict[str, evidence.Digest]:
        return evidence.stored(self._folder, post.JOBS)

    def _summary(self) -> Summary:
        return summarise_campaign(self.config, self.claims, figures.available(self._digests))

    def _figures(self) -> dict[str, Figure]:
        return {name: self.plot(name) for name in figures.available(self._digests)}


def load(path: PathLike) -> Any:
    """Opens a run folder, finished or not, with or without its checkpoints."""
    kinds = {"train": TrainRun, "branch_test": BranchTest, "judge": Judgement, "report": Pooled}
    kinds |= {"diagnose": Diagnosis, "reproduce": Reproduction}
    if (kind := RunFolder(path).require_config()["job"]["kind"]) not in kinds:
        raise UsageError(f"{path} is a run of an unknown kind, {kind!r}. Upgrade plateau_jax.")
    return kinds[kind](path)


def finish(folder: RunFolder, result: dict[str, Any]) -> None:
    """Writes the figures and the page, and `result.json` last: it marks the run as finished."""
    run = load(folder.path)
    records = with_marks(run._records, result)
    if records != run._records:
        folder.write_records(records)
    run.result = result = without_home(result | {"lines": len(records)})
    run._publish()
    folder.write_json("result.json", result)
