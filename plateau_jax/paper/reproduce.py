"""`reproduce`: runs the post's studies, and says claim by claim whether we find the same.

Opening a campaign's folder needs no JAX, so what trains is imported late.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plateau_jax import config
from plateau_jax.commands.runs import Run, write_run
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import blaming, unknown
from plateau_jax.paper import evidence, figures, post
from plateau_jax.paper.evidence import Job, Reads
from plateau_jax.report.progress import say
from plateau_jax.report.text import Preview, Summary
from plateau_jax.store.provenance import as_flags, as_settings, provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from plateau_jax.paper.campaign import Campaign

_SECONDS_TO_REPORT = 10


@dataclasses.dataclass(frozen=True)
class ReproductionResult:
    """The result of `reproduce`. The claims themselves are in `claims.json`.

    Attributes:
        counts: How many claims had each outcome.
    """

    counts: Mapping[str, int]


class Reproduction(Run[ReproductionResult]):
    """What `reproduce` returns. Its `details` are a `ReproductionResult`."""

    _result_type = ReproductionResult

    @property
    def claims(self) -> list[dict[str, Any]]:
        """For each: its `study`, `claim`, the `published` figure, `ours`, and the `outcome`."""
        stored = self._folder.read_json("claims.json")
        if stored:
            return list(stored["claims"])
        return post.decide(self._digests, self.config["job"]["preset"])

    def to_frame(self) -> pd.DataFrame:
        """Tabulates the claims.

        Returns:
            A row for each.
        """
        import pandas as pd

        return pd.DataFrame(self.claims)

    def plot(self, name: str = "lottery") -> Figure:
        """Draws our version of one of the post's figures.

        Args:
            name: Which. The files under `figures/` have the same names.

        Returns:
            A Matplotlib figure.
        """
        available = figures.available(self._digests)
        if name not in available:
            raise unknown("figure for the jobs that have run,", name, available)
        return figures.draw(name, self._digests)

    @functools.cached_property
    def _digests(self) -> dict[str, evidence.Digest]:
        return evidence.stored(self._folder, post.JOBS)

    def _summary(self) -> Summary:
        return post.summarise_campaign(self.config, self.claims, figures.available(self._digests))

    def _figures(self) -> dict[str, Figure]:
        return {name: self.plot(name) for name in figures.available(self._digests)}


def reproduce(
    studies: Sequence[str] | str = (),
    *,
    preset: str = "small",
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    dry_run: bool = False,
) -> Reproduction | Preview:
    """Runs what the folder lacks of the post's studies, and decides every claim that it can.

    Args:
        studies: Names such as `"noise"`, or `"repeats.sooner"` for one claim. Default: all.
        preset: `small`, or `paper` for the post's size.
        settings: Changes by dotted path, as in `{"baseline.seeds": [1], "test.retention": 0}`.
            The result names them as departures from the post.
        out: The campaign's folder, which gathers any studies. Default: one under `runs/`.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The campaign, with an outcome for each claim. For a dry run, each study's cost as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.
    """
    from plateau_jax.commands import jobs
    from plateau_jax.paper.campaign import Campaign, sized

    stopper = Stopper(time_limit)
    chosen = post.choose([studies] if isinstance(studies, str) else list(studies), preset)
    bases = sized(preset, settings or {})
    every_setting = config.flatten(bases["mqar"]) | config.flatten(bases["graded"])
    changes = {path: every_setting[path] for path in sorted(settings or {})}
    # The studies are left out, so that one folder can gather them piece by piece.
    job = {"kind": "reproduce", "preset": preset} | changes
    folder = RunFolder(default_folder(f"reproduce-{preset}", job) if out is None else out)
    folder.check(job)
    campaign = Campaign(bases, changes.get("baseline.seeds"), folder)
    described = _describe(folder, job, changes, list(chosen)) | jobs.platform()
    jobs.announce(f"the post, {described['title']}")
    needed = {study: campaign.jobs_for(claims) for study, claims in chosen.items()}
    if dry_run:
        return Preview(f"{campaign.estimate(_left(folder, needed))}\nFolder: {folder.path}")

    # Settings that a late job would refuse are refused before the first runs.
    for each in _in_order(_left(folder, needed)):
        if not isinstance(each, Reads):
            with blaming(f"The job {each.name}"):
                campaign.spec(each)
    with folder.claim(job):
        left = _in_order(_left(folder, needed))
        if left or not folder.is_finished:
            folder.begin(described)
        _run_all(campaign, left, preset, stopper)
        before = folder.read_json("claims.json")
        _decide(folder, preset)  # a rule that was corrected applies to the evidence there is
        claims = folder.read_json("claims.json")
        if not folder.is_finished or claims != before:
            result = ReproductionResult(post.tally(claims["claims"]))
            write_run(Reproduction(folder.path), result, curves=None)
    return Reproduction(folder.path)


def _describe(
    folder: RunFolder, job: Mapping[str, Any], changes: Mapping[str, Any], chosen: Sequence[str]
) -> dict[str, Any]:
    """Returns `config.json`. Its command repeats every study that the folder has gathered."""
    earlier = folder.require_config().get("studies", []) if folder.is_run else []
    studies = list(dict.fromkeys([*earlier, *chosen]))
    named = None if post.STUDIES.keys() <= set(studies) else ",".join(studies)
    departures = as_settings(changes)
    words = [*as_flags({"preset": job["preset"], "study": named}), *departures]
    title = f"preset {job['preset']}"
    if departures:
        title += f", with {', '.join(flag.removeprefix('--set=') for flag in departures)}"
    return provenance("reproduce", words) | {"title": title, "studies": studies, "job": job}


def _left(folder: RunFolder, needed: Mapping[str, Sequence[Job]]) -> dict[str, list[Job]]:
    """Returns the unfinished jobs, each under the first study that needs it."""
    taken = set(evidence.stored(folder, post.JOBS))
    left = {}
    for study, jobs in needed.items():
        left[study] = [job for job in jobs if job.name not in taken]
        taken |= {job.name for job in jobs}
    return left


def _in_order(left: Mapping[str, Sequence[Job]]) -> list[Job]:
    """Puts reads right after their baseline, while all its checkpoints are on this machine."""
    jobs = [job for own in left.values() for job in own]

    def place(job: Job) -> float:
        if isinstance(job, Reads):
            return jobs.index(job.baseline) + 0.5 if job.baseline in jobs else -1
        return jobs.index(job)

    return sorted(jobs, key=place)


def _run_all(campaign: Campaign, jobs: Sequence[Job], preset: str, stopper: Stopper) -> None:
    longest_start = 0.0
    for number, job in enumerate(jobs, 1):
        # A job that could only compile would overrun the limit for nothing.
        if number > 1 and stopper.should_stop(longest_start + _SECONDS_TO_REPORT):
            stopper.stop(f"before the job {job.name}, in {campaign.folder.path}")
        say(f"Job {number} of {len(jobs)}: {job.name}.")
        campaign.run(job, stopper)
        timing = _decide(campaign.folder, preset)[job.name].fields.get("timing", {})
        longest_start = max(longest_start, timing.get("compile_seconds", 0))


def _decide(folder: RunFolder, preset: str) -> Mapping[str, evidence.Digest]:
    """Writes `claims.json` from the evidence so far, and returns that evidence."""
    digests = evidence.stored(folder, post.JOBS)
    folder.write_json("claims.json", {"claims": post.decide(digests, preset)})
    return digests
