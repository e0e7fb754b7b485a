"""The whole post: runs its studies, and says claim by claim whether we find the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import config, devices
from plateau_jax.commands import recording
from plateau_jax.commands.provenance import as_flags, as_settings, provenance
from plateau_jax.commands.runs import Reproduction, finish
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import blaming
from plateau_jax.paper import campaign as costing
from plateau_jax.paper import evidence, jobs_of, post
from plateau_jax.paper.campaign import Campaign, sized
from plateau_jax.paper.evidence import Job, Reads, Seeds, Test
from plateau_jax.paper.post import tally
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder

_SECONDS_TO_REPORT = 10


def reproduce(
    studies: Sequence[str] | str = (),
    *,
    preset: str = "small",
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
) -> Reproduction:
    """Runs what the folder lacks of these studies, and decides every claim that it can.

    Args:
        studies: Names such as `"noise"`, or `"repeats.sooner"` for one claim. Default: all.
        preset: `small`, or `paper` for the post's size.
        settings: Changes by dotted path, as in `{"baseline.seeds": [1], "test.retention": 0}`.
            The result names them as departures from the post.
        out: The campaign's folder, which gathers any studies. Default: one under `runs/`.
        time_limit: Seconds, or text such as `"9m"`.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.
    """
    stopper = Stopper(time_limit)
    return Reproducing(studies, preset, settings or {}, out).run(stopper)


class Reproducing:
    """One `reproduce` command, checked and ready to run."""

    def __init__(
        self,
        studies: Sequence[str] | str,
        preset: str,
        settings: Mapping[str, Any],
        out: PathLike | None,
    ) -> None:
        names = [studies] if isinstance(studies, str) else list(studies)
        self._chosen = {name: jobs_of(own) for name, own in post.choose(names, preset).items()}
        bases = sized(preset, settings)
        mqar, graded = map(config.flatten, bases.values())
        changes = {path: (mqar | graded)[path] for path in sorted(settings)}
        # The studies are left out, so that one folder can gather them piece by piece.
        self._job: dict[str, Any] = {"kind": "reproduce", "preset": preset} | changes
        default = default_folder(f"reproduce-{preset}", self._job)
        self._folder = RunFolder(default if out is None else out)
        self._campaign = Campaign(bases, changes.get("baseline.seeds"), self._folder)
        self._spelled = as_settings(changes)
        departures = ", ".join(flag.removeprefix("--set=") for flag in self._spelled)
        self._title = f"preset {preset}" + (f", with {departures}" if changes else "")
        self._folder.check(self._job)

    def preview(self) -> str:
        """What each study has left to run, and what that costs."""
        say(f"Device: {devices.describe()}. Task: the post, {self._title}.")
        costs = costing.estimate(self._campaign, self._left())
        return f"{costs}\nFolder: {self._folder.path}"

    def run(self, stopper: Stopper) -> Reproduction:
        say(f"Device: {devices.describe()}. Task: the post, {self._title}.")
        for job in (job for jobs in self._left().values() for job in jobs):
            with blaming(f"The job {job.name}"):
                self._vet(job)
        with self._folder.claim(self._job):
            if (left := _in_order(self._left())) or not self._folder.result():
                self._folder.write_json("config.json", self._config())
                (self._folder.path / "result.json").unlink(missing_ok=True)
            longest_start = 0.0
            for number, job in enumerate(left):
                # A job that could only compile would overrun the limit for nothing.
                if number and stopper.should_stop(longest_start + _SECONDS_TO_REPORT):
                    stopper.stop(f"before the job {job.name}, in {self._folder.path}")
                say(f"Job {number + 1} of {len(left)}: {job.name}.")
                self._campaign.run(job, stopper)
                timing = self._decide()[job.name].fields.get("timing", {})
                longest_start = max(longest_start, timing.get("compile_seconds", 0))
            before = self._folder.read_json("claims.json")
            self._decide()  # a rule that was corrected applies to evidence that is already there
            claims = self._folder.read_json("claims.json")
            if not self._folder.result() or claims != before:
                finish(self._folder, {"counts": tally(claims["claims"])})
        return Reproduction(self._folder.path)

    def _config(self) -> dict[str, Any]:
        """Its command repeats every study that the folder has gathered."""
        earlier = (self._folder.config() or {}).get("studies", [])
        studies = list(dict.fromkeys([*earlier, *self._chosen]))
        named = None if post.STUDIES.keys() <= set(studies) else ",".join(studies)
        words = [*as_flags({"preset": self._job["preset"], "study": named}), *self._spelled]
        described = {"title": self._title, "studies": studies, "job": self._job}
        return provenance("reproduce", words) | recording.platform() | described

    def _vet(self, job: Job) -> None:
        """Settings that a late job would refuse are refused before the first."""
        if isinstance(job, Seeds):
            self._campaign.training(job)
        elif isinstance(job, Test):
            self._campaign.plan(job, None)

    def _decide(self) -> Mapping[str, evidence.Digest]:
        digests = evidence.stored(self._folder, post.JOBS)
        self._folder.write_json(
            "claims.json", {"claims": post.decide(digests, self._job["preset"])}
        )
        return digests

    def _left(self) -> dict[str, list[Job]]:
        """The unfinished jobs, each under the first study that needs it."""
        taken, left = set(evidence.stored(self._folder, post.JOBS)), {}
        for name, jobs in self._chosen.items():
            left[name] = [job for job in jobs if job.name not in taken]
            taken |= {job.name for job in jobs}
        return left


def _in_order(left: Mapping[str, Sequence[Job]]) -> list[Job]:
    """Reads follow their baseline at once, while all its checkpoints are on this machine."""
    jobs = [job for own in left.values() for job in own]

    def place(job: Job) -> float:
        if isinstance(job, Reads):
            return jobs.index(job.baseline) + 0.5 if job.baseline in jobs else -1
        return jobs.index(job)

    return sorted(jobs, key=place)
