"""`reproduce`: runs the post's studies, and says claim by claim whether we find the same.

Opening a campaign's folder needs no JAX, so what trains is imported late.
"""

from __future__ import annotations

import dataclasses
import functools
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plateau_jax import config
from plateau_jax.api.results import Run, publish_as
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError, blaming, spell_argument, unknown
from plateau_jax.paper import evidence, figures, pieces, post
from plateau_jax.paper.evidence import Job, Reads
from plateau_jax.report.calls import call_of, setting_flags
from plateau_jax.report.progress import say
from plateau_jax.report.text import Preview, Summary
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder, differences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from plateau_jax.paper.campaign import Campaign

_SECONDS_TO_REPORT = 10
# These say how much is run, and not what is trained, so they may differ within one campaign.
_EXTENT = ("baseline.seeds", "baseline.updates", "test.retention", "test.stop")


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

    def _tables(self) -> dict[str, Callable[[], Any]]:
        return {"claims": lambda: self.claims}

    def plot(self, name: str = "lottery", *, ax: Any = None) -> Figure:  # type: ignore[override]
        """Draws our version of one of the post's figures.

        Args:
            name: Which. The files under `figures/` have the same names.
            ax: Matplotlib axes to draw on, one for each panel. Default: a new figure.

        Returns:
            A Matplotlib figure.
        """
        available = figures.available(self._digests)
        if name not in available:
            raise unknown("figure for the jobs that have run,", name, available)
        return figures.draw(name, self._digests, ax)

    @functools.cached_property
    def _digests(self) -> dict[str, evidence.Digest]:
        return pieces.stored(self._folder, post.JOBS)

    def _summary(self) -> Summary:
        shown = figures.available(self._digests)
        return post.summarise_campaign(self.config, self.claims, shown, self._digests)

    def _figures(self) -> dict[str, Figure]:
        return {name: self.plot(name) for name in figures.available(self._digests)}


def reproduce(
    studies: Sequence[str] | str = (),
    *,
    preset: str = "small",
    settings: Mapping[str, Any] | None = None,
    join: Sequence[PathLike] = (),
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
        join: Other campaigns' folders, as from other machines, whose evidence is copied in. With
            no `studies`, nothing is run.
        out: The campaign's folder, which gathers any studies and seeds. Default: one under `runs/`.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The campaign, with an outcome for each claim. For a dry run, each study's cost as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.
    """
    from plateau_jax.paper.campaign import Campaign, sized
    from plateau_jax.training import jobs

    stopper = Stopper(time_limit)
    names = [studies] if isinstance(studies, str) else list(studies)
    chosen = post.choose(names, preset) if names or not join else {}
    recipe = _recipe(preset, out)
    bases = sized(preset, settings or {}, recipe)
    every_setting = config.flatten(bases["mqar"]) | config.flatten(bases["graded"])
    changes = {path: every_setting[path] for path in sorted(settings or {})}
    # The studies are left out, so that one folder can gather them piece by piece.
    job = {"kind": "reproduce", "preset": preset} | ({"recipe": recipe} if recipe else {}) | changes
    folder = RunFolder(default_folder(f"reproduce-{preset}", job) if out is None else out)
    if folder.is_run:  # it keeps the extent that it began with as its name
        stored = folder.require_config()["job"]
        job = _without_extent(job) | {path: stored[path] for path in _EXTENT if path in stored}
    folder.check(job)
    others = [_open_alike(path, job) for path in join]
    campaign = Campaign(bases, changes.get("baseline.seeds"), folder)
    described = _describe(
        job, {shlex.join(setting_flags(changes)): list(chosen)}, [folder, *others]
    )
    jobs.announce(f"the post, {described['title']}")
    needed = {study: campaign.jobs_for(claims) for study, claims in chosen.items()}
    left = _left(campaign, needed)
    if dry_run:
        return Preview(f"{campaign.estimate(left)}\nFolder: {folder.path}")

    # Settings that a late job would refuse are refused before the first runs.
    for each in _in_order(left):
        if not isinstance(each, Reads):
            with blaming(f"The job {each.name}"):
                campaign.spec(each)
    with folder.claim(job):
        if others or any(left.values()) or not folder.is_finished:
            folder.begin(described | jobs.platform())
        for other in others:
            pieces.take_in(folder, other, post.JOBS)
        left = _left(campaign, needed)  # what was joined need not be run
        _run_all(campaign, _in_order(left), preset, stopper)
        before = folder.read_json("claims.json")
        _decide(folder, preset)  # a rule that was corrected applies to the evidence there is
        claims = folder.read_json("claims.json")
        if not folder.is_finished or claims != before:
            result = ReproductionResult(post.tally(claims["claims"]))
            folder.finish(result, None, functools.partial(publish_as, Reproduction))
    return Reproduction(folder.path)


def _recipe(preset: str, out: PathLike | None) -> int | None:
    """Numbers the `paper` recipe, so that evidence of two is never mixed. The first has none."""
    if out is not None and RunFolder(out).is_run:
        return RunFolder(out).require_config()["job"].get("recipe")
    return 2 if preset == "paper" else None


def _without_extent(job: Mapping[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in job.items() if path not in _EXTENT}


def _open_alike(path: PathLike, job: Mapping[str, Any]) -> RunFolder:
    """Opens a campaign to join, and refuses one that trained something else."""
    other = RunFolder(path)
    changes = differences(_without_extent(other.require_config()["job"]), _without_extent(job))
    if changes:
        raise UsageError(
            f"{path} cannot be joined, since {changes}. Pass campaigns of one "
            f"{spell_argument('preset')}, with the settings that they ran under."
        )
    return other


def _describe(
    job: Mapping[str, Any], asked: Mapping[str, Sequence[str]], folders: Sequence[RunFolder]
) -> dict[str, Any]:
    """Returns `config.json`. Its commands repeat all that the campaign has gathered.

    Args:
        job: What the campaign trains.
        asked: The studies of this call, under the flags for its settings.
        folders: The campaign's own folder, and those that join it.
    """
    gathered: dict[str, list[str]] = {}
    for earlier in [*(_gathered(folder) for folder in folders if folder.is_run), asked]:
        for flags, studies in earlier.items():
            if studies:
                gathered[flags] = list(dict.fromkeys([*gathered.get(flags, ()), *studies]))
    commands = []
    for flags, studies in gathered.items():
        named = None if post.STUDIES.keys() <= set(studies) else ",".join(studies)
        study = f" --study={named}" if named else ""
        commands.append(
            f"python -m launch.reproduce --preset={job['preset']}{study} {flags}".rstrip()
        )
    calls = [shlex.split(flags) for flags in gathered] or [[]]
    departures = [flag for flag in calls[0] if all(flag in call for call in calls)]
    title = f"preset {job['preset']}"
    if departures:
        title += f", with {', '.join(flag.removeprefix('--set=') for flag in departures)}"
    described = {"command": "\n".join(commands), "title": title, "gathered": gathered, "job": job}
    return provenance(call_of("reproduce")) | described


def _gathered(folder: RunFolder) -> Mapping[str, Sequence[str]]:
    """Returns the studies that a campaign has been asked for, under the flags of each call."""
    stored = folder.require_config()
    changes = {}
    for path, value in stored["job"].items():
        if path not in ("kind", "preset"):
            changes[path] = tuple(value) if isinstance(value, list) else value
    first = {shlex.join(setting_flags(changes)): stored.get("studies", ())}
    return dict(stored.get("gathered", first))


def _left(campaign: Campaign, needed: Mapping[str, Sequence[Job]]) -> dict[str, list[Job]]:
    """Returns the unfinished jobs, each under the first study that needs it."""
    taken: set[Job] = set()
    left = {}
    for study, jobs in needed.items():
        left[study] = [job for job in jobs if job not in taken and campaign.remainder(job)]
        taken.update(jobs)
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
        try:
            (campaign.remainder(job) or campaign).run(job, stopper)
        finally:  # a run that was stopped counts too
            digests = _decide(campaign.folder, preset)
        timing = digests[job.name].fields.get("timing", {})
        longest_start = max(longest_start, timing.get("compile_seconds", 0))


def _decide(folder: RunFolder, preset: str) -> Mapping[str, evidence.Digest]:
    """Writes `claims.json` from the evidence so far, and returns that evidence."""
    digests = pieces.stored(folder, post.JOBS)
    folder.write_json("claims.json", {"claims": post.decide(digests, preset)})
    return digests
