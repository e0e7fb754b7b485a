"""The host loop: asks what each branch does next, calls the program, logs, and saves.

A *leg* is a branch's training up to its next evaluation. Legs are computed from the curves alone,
and a save holds the curves with the state, so a resumed job ends where an unbroken one would.
"""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices
from plateau_jax.engine import checkpoints
from plateau_jax.engine.program import Placed, Program
from plateau_jax.engine.scoring import evaluation_cost
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError
from plateau_jax.models.base import by_path
from plateau_jax.report.progress import Progress, duration, say
from plateau_jax.report.text import span
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.verdict.curves import RETENTION, TREATMENT, Curve, Record
from plateau_jax.verdict.legs import Leg

# Short calls keep progress live and stops prompt. They also bound memory, which some versions of
# XLA's CPU backend only give back when a call returns. Results do not depend on their length.
_SECONDS_A_CALL = 1.0
_SECONDS_TO_SAVE_AND_EXIT = 3.0


@dataclasses.dataclass(frozen=True)
class Job:
    """A program, and the host's side of running it.

    Attributes:
        title: Starts each line of progress.
        names: The fields that identify each branch in `metrics.jsonl`.
        next_legs: Given all curves so far, returns each branch's next leg, or None if it has ended.
        first_update: The update of the branch point, or of each branch's. The clock starts there.
        after_evaluation: Called with the log and a function that fetches the state.
        after_save: Called with every record so far.
        updates_after: Branch updates that follow this job. Only the time estimate uses it.
    """

    title: str
    program: Program
    names: Sequence[Record]
    next_legs: Callable[[Sequence[Curve]], Sequence[Leg | None]]
    first_update: int | Sequence[int] = 0
    after_evaluation: Callable[["Log", Callable[[], State]], None] = lambda *_: None
    after_save: Callable[[Sequence[Record]], None] = lambda _: None
    updates_after: int = 0


@dataclasses.dataclass
class Log:
    """A job's progress so far. A save holds this and the state."""

    records: list[list[Record]]  # for each branch, one record for each evaluation
    clock: int = 0  # updates since the branch point
    branch_updates: int = 0  # updates summed over the branches
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    resumed_from: list[int] = dataclasses.field(default_factory=list)  # the clock at each resume

    @functools.cached_property
    def curves(self) -> list[Curve]:
        """The same records. A curve keeps the columns that were read, so none is built twice."""
        return [Curve(tuple(records)) for records in self.records]

    def add(self, branch: int, record: Record) -> None:
        self.curves[branch] = self.curves[branch].extended(record)
        self.records[branch].append(record)

    def as_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def timing(self) -> dict[str, Any]:
        """The fields that a result reports as its timing."""
        return {
            name: value
            for name, value in self.as_fields().items()
            if name not in ("records", "clock")
        }


def run(job: Job, start: State, folder: RunFolder, stopper: Stopper) -> tuple[State, Log]:
    """Runs the job to its end, from the folder's last save if there is one, else from `start`.

    Returns:
        The last state, and the log.

    Raises:
        Stopped: If the time limit or SIGTERM came first. The job is saved.
    """
    saves = checkpoints.Store(folder.saves, latest=2)
    state, log = _resume_or_start(job, start, saves)

    def save(state: State) -> None:
        saves.save(log.clock, state, log.as_fields())
        records = [record for branch in log.records for record in branch]
        folder.write_records(records)
        job.after_save(records)

    with stopper.catching_signals(), devices.exhaustion_explained():
        if any(job.next_legs(log.curves)):
            state = _train(job, state, log, save, stopper)
        save(state)
    if any(job.next_legs(log.curves)):
        stopper.stop(f"at update {log.clock:,}, in {folder.path}")
    return state, log


def _resume_or_start(job: Job, start: State, saves: checkpoints.Store) -> tuple[State, Log]:
    saved = saves.newest()
    if saved is None:
        if (saves.folder.parent / "metrics.jsonl").exists():  # every save was damaged
            RunFolder(saves.folder.parent).set_curves_aside()
        return start, Log([[] for _ in job.names])
    arrays, log_fields = saved
    # This release may log more measures than the one that saved. Those start empty.
    empty_readings = jax.tree.map(np.zeros_like, dict(start.readings))
    arrays["readings"] = empty_readings | arrays["readings"]
    if by_path(arrays.get("levers", {})).keys() != by_path(start.levers).keys():
        raise UsageError(
            f"{saves.folder.parent} was begun by an earlier release, whose levers acted on other "
            "weights, so it cannot resume. Its curves are kept. Use another folder."
        )
    state = checkpoints.fit(arrays, start)
    log = Log(**log_fields)
    log.resumed_from.append(log.clock)
    say(f"{job.title}: resuming from the save at update {log.clock:,}.")
    return state, log


def _train(
    job: Job, state: State, log: Log, save: Callable[[State], None], stopper: Stopper
) -> State:
    """Trains until every branch has ended or it is time to stop."""
    program = job.program
    prepare(job, state, log)
    seconds_an_update = math.inf  # so the first call is the shortest that there can be
    seconds_a_call = min(_SECONDS_A_CALL, stopper.between_saves)
    placed = program.place(state)
    legs = job.next_legs(log.curves)
    last_save = time.monotonic()
    longest_call = 0.0
    recent_calls = collections.deque[tuple[int, float]](maxlen=30)  # branch updates, and seconds

    with Progress(job.title) as progress:
        while any(legs):
            # Train for about `seconds_a_call`, but not past any branch's next evaluation.
            blocks = max(1, int(seconds_a_call / seconds_an_update / program.block))
            to_evaluation = min(leg.until - log.clock for leg in legs if leg)
            to_switch = program.untils[program.untils > log.clock].min(initial=math.inf) - log.clock
            updates = int(min(blocks * program.block, to_evaluation, to_switch))
            running = _count_running(legs)

            started = time.monotonic()
            placed, was_evaluated = _call(job, placed, legs, updates, log)
            seconds = time.monotonic() - started
            log.train_seconds += seconds
            longest_call = max(longest_call, seconds)

            if was_evaluated:
                job.after_evaluation(log, functools.partial(program.fetch, placed))
                legs = job.next_legs(log.curves)
            if not updates:
                continue  # never stop before training, so that any time limit makes progress

            # A call that evaluated gives only an upper bound.
            seconds_an_update = min(
                seconds / updates, seconds_an_update if was_evaluated else math.inf
            )
            recent_calls.append((running * updates, seconds))
            if len(recent_calls) == 2:  # the first call warmed up
                say(f"{job.title}: {estimate(job, log, running / seconds_an_update)}.")
            recent_updates, recent_seconds = np.sum(recent_calls, axis=0)
            rate = recent_updates / recent_seconds
            left = _updates_left(legs, log.clock)
            progress.show(
                _status(log, legs, program.experiment.metric_name), log.branch_updates, left, rate
            )

            if stopper.should_stop(longest_call + _SECONDS_TO_SAVE_AND_EXIT):
                break
            if time.monotonic() - last_save > stopper.between_saves:
                save(program.fetch(placed))
                last_save = time.monotonic()
    return program.fetch(placed)


def _call(
    job: Job, placed: Placed, legs: Sequence[Leg | None], updates: int, log: Log
) -> tuple[Placed, bool]:
    """Calls the program once, and logs it. Returns the state, and whether it evaluated a branch."""
    is_live = np.array([leg is not None for leg in legs])
    is_treated = np.array([leg is not None and leg.phase != RETENTION for leg in legs])
    is_due = np.array([leg is not None and leg.until == log.clock + updates for leg in legs])
    placed, metrics = job.program.advance(
        placed, log.clock, updates, is_live=is_live, is_treated=is_treated, is_due=is_due
    )
    log.clock += updates
    log.branch_updates += updates * int(is_live.sum())
    for index, leg in enumerate(legs):
        if leg and is_due[index]:
            when = {"update": log.clock, "phase": leg.phase}
            values = {name: _to_json(column[index]) for name, column in metrics.items()}
            log.add(index, job.names[index] | when | values)
    return placed, bool(is_due.any())


def prepare(job: Job, state: State, log: Log) -> None:
    """Compiles the job's program, and checks that it fits in memory."""
    say(f"{job.title}: compiling.")
    log.compile_seconds += job.program.compile(state, job.first_update)
    devices.require_room(job.program.memory_bytes, job.program.tiles.devices)


def estimate(job: Job, log: Log, rate: float) -> str:
    """Says how long the rest of the job may take, at `rate` branch updates a second."""
    experiment = job.program.experiment
    legs = job.next_legs(log.curves)
    left = _updates_left(legs, log.clock)
    # Besides the regular evaluations, a branch has one at its end, and one at clock 0.
    evaluations = (
        _count_running(legs) * (1 if log.clock else 2) + left // experiment.evaluation.every
    )
    seconds = (left + evaluations * evaluation_cost(experiment)) / rate
    words = (
        f"at most {left:,} updates left across {_count_running(legs)} runs, "
        f"at about {float(f'{rate:.2g}'):,g} a second: "
        f"up to {duration(seconds)}"
    )
    if job.updates_after:
        words += f", and up to {duration(job.updates_after / rate)} more for the test"
    return words


def time_update(program: Program, state: State, live: np.ndarray, least_seconds: float) -> float:
    """Returns the seconds that one update of every live branch takes, on a copy of `state`."""
    placed = program.place(state)
    nobody = np.zeros_like(live)
    updates = program.block
    long_enough = 5 * _SECONDS_A_CALL  # the first call warms up, so it only counts if it is long
    while True:
        started = time.monotonic()
        placed, _ = program.advance(
            placed, 0, updates, is_live=live, is_treated=live, is_due=nobody
        )
        seconds = time.monotonic() - started
        if seconds > long_enough:
            return seconds / updates
        updates *= 4
        long_enough = least_seconds


def try_out(program: Program, start: State, names: Sequence[Record], updates: int) -> list[Curve]:
    """Returns each branch's evaluations before and after a few updates. Nothing is saved."""
    job = Job("Trial", program, names, next_legs=lambda _: [])
    log = Log([[] for _ in names])
    program.compile(start, 0)
    placed = program.place(start)
    for until in (0, updates):
        legs = [Leg(TREATMENT, until, until)] * len(names)
        placed, _ = _call(job, placed, legs, until, log)
    return log.curves


def _to_json(value: np.generic) -> bool | float | None:
    if isinstance(value, np.bool_):
        return bool(value)
    # Through text, for the shortest decimal that gives this float32 back.
    return float(str(value)) if math.isfinite(value.item()) else None


def _count_running(legs: Sequence[Leg | None]) -> int:
    return sum(leg is not None for leg in legs)


def _updates_left(legs: Sequence[Leg | None], clock: int) -> int:
    """Returns the most updates that are left, summed over the branches."""
    return sum(leg.latest_end - clock for leg in legs if leg)


def _status(log: Log, legs: Sequence[Leg | None], metric: str) -> str:
    values = [records[-1][metric] or 0 for records in log.records]
    scores = span(values, ".2f", between="-")
    return f"update {log.clock:,}, {_count_running(legs)}/{len(legs)} running, {metric} {scores}"
