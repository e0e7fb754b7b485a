"""The host loop: asks what each branch does next, calls the program, records, and saves."""

import collections
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices
from plateau_jax.analysis.curves import Curve, Record
from plateau_jax.analysis.rules import RETENTION, TREATMENT, Leg
from plateau_jax.engine import checkpoints
from plateau_jax.engine.program import Placed, Program
from plateau_jax.engine.scoring import evaluation_cost
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.report.progress import Progress, duration, say
from plateau_jax.store.run_folder import RunFolder

# Short calls keep progress live and stops prompt. They also bound memory, which some versions of
# XLA's CPU backend only give back when a call returns. Results do not depend on their length.
_SECONDS_A_CALL = 1.0
_SECONDS_TO_SAVE_AND_EXIT = 3.0


@dataclasses.dataclass(frozen=True)
class Job:
    """A program, and the host's side of running it.

    Attributes:
        names: The fields that identify each branch in `metrics.jsonl`.
        next_legs: From all curves so far, what each branch does next; None once it has ended.
        after_evaluation: Called with the clock and a function that fetches the state.
        after_save: Called with every record so far.
        updates_after: Branch updates that follow this job, for the estimate alone.
    """

    title: str
    program: Program
    names: Sequence[Record]
    next_legs: Callable[[Sequence[Curve]], Sequence[Leg | None]]
    first_update: int = 0
    after_evaluation: Callable[[int, Callable[[], State]], None] = lambda *_: None
    after_save: Callable[[Sequence[Record]], None] = lambda _: None
    updates_after: int = 0


@dataclasses.dataclass
class Log:
    """Everything besides the state that a save holds."""

    records: list[list[Record]]  # by branch
    clock: int = 0
    branch_updates: int = 0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    resumed_from: list[int] = dataclasses.field(default_factory=list)

    @property
    def curves(self) -> list[Curve]:
        return [Curve(tuple(records)) for records in self.records]

    @property
    def timing(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("records", "clock")
        }


def run(job: Job, start: State, folder: RunFolder, stopper: Stopper) -> tuple[State, Log]:
    """Runs the job to its end, from the folder's last save if there is one, else from `start`."""
    saves = checkpoints.Store(folder.saves, latest=2)
    state, log = start, Log([[] for _ in job.names])
    if saved := saves.newest():
        arrays, info = saved
        # A release may log more than the one that saved. Such a reading starts empty.
        arrays["readings"] = jax.tree.map(np.zeros_like, dict(start.readings)) | arrays["readings"]
        state, log = checkpoints.fit(arrays, start), Log(**info)
        log.resumed_from.append(log.clock)
        say(f"{job.title}: going on from the save at update {log.clock:,}.")

    def save(state: State) -> None:
        saves.save(log.clock, state, vars(log))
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


def prepare(job: Job, state: State, log: Log) -> tuple[float, str]:
    """Compiles, times a few updates on a copy of `state`, and says how long the job may take.

    Returns the seconds that one update of every live branch takes, and the estimate in words.
    """
    program, legs = job.program, job.next_legs(log.curves)
    say(f"{job.title}: compiling.")
    log.compile_seconds += program.compile(state, job.first_update)
    devices.require_room(program.memory_bytes, program.tiles.devices)
    live = np.array([leg is not None for leg in legs])
    pace = time_update(program, state, live, 0.3 * _SECONDS_A_CALL)
    rate, left = live.sum() / pace, _updates_left(legs, log.clock)
    evaluations = live.sum() * (1 if log.clock else 2) + left // program.experiment.evaluation.every
    total = (left + evaluations * evaluation_cost(program.experiment)) / rate
    after = f", and up to {duration(job.updates_after / rate)} more for the test"
    estimate = (
        f"at most {left:,} updates over all branches, at about {float(f'{rate:.2g}'):,g} a second: "
        f"up to {duration(total)}{after if job.updates_after else ''}"
    )
    say(f"{job.title}: {estimate}.")
    return pace, estimate


def time_update(program: Program, state: State, live: np.ndarray, least_seconds: float) -> float:
    """The seconds that one update of every live branch takes, on a copy of `state`."""
    placed = program.place(state)
    # The first call warms the runtime up, so it only counts if it is long anyway.
    for growth in itertools.count():
        updates, started = program.block * 4**growth, time.monotonic()
        placed, _ = program.advance(
            placed, 0, updates, is_live=live, is_treated=live, is_due=np.zeros_like(live)
        )
        seconds = time.monotonic() - started
        if seconds > (least_seconds if growth else 5 * _SECONDS_A_CALL):
            break
    return seconds / updates


def try_out(program: Program, start: State, names: Sequence[Record], updates: int) -> list[Curve]:
    """Each branch's evaluations before and after a few updates. Nothing is saved."""
    job, log = Job("Trial", program, names, lambda _: []), Log([[] for _ in names])
    program.compile(start, 0)
    placed = program.place(start)
    for until in (0, updates):
        placed, _ = _call(job, placed, [Leg(TREATMENT, until, until)] * len(names), until, log)
    return log.curves


def _train(
    job: Job, state: State, log: Log, save: Callable[[State], None], stopper: Stopper
) -> State:
    """Trains until every branch has ended or it is time to stop."""
    program = job.program
    pace, _ = prepare(job, state, log)
    placed, legs = program.place(state), job.next_legs(log.curves)
    last_save, longest_call, recent = time.monotonic(), 0.0, collections.deque[Any](maxlen=30)
    a_call = min(_SECONDS_A_CALL, stopper.between_saves)
    with Progress(job.title) as progress:
        while any(legs):
            affordable = program.block * max(1, int(a_call / pace / program.block))
            updates = min(affordable, *(leg.until - log.clock for leg in legs if leg))
            started, running = time.monotonic(), sum(map(bool, legs))
            placed, was_evaluated = _call(job, placed, legs, updates, log)
            seconds = time.monotonic() - started
            log.train_seconds += seconds
            longest_call = max(longest_call, seconds)
            if was_evaluated:
                job.after_evaluation(log.clock, functools.partial(program.fetch, placed))
                legs = job.next_legs(log.curves)
            else:
                pace = seconds / updates
            if not updates:
                continue  # however short the limit, each run of the command gets further
            recent.append((running * updates, seconds))
            left, rate = _updates_left(legs, log.clock), np.divide(*np.sum(recent, axis=0))
            progress.show(_status(log, legs), log.branch_updates, left, rate)
            if stopper.should_stop(longest_call + _SECONDS_TO_SAVE_AND_EXIT):
                break
            if time.monotonic() - last_save > stopper.between_saves:
                save(program.fetch(placed))
                last_save = time.monotonic()
    return program.fetch(placed)


def _call(
    job: Job, placed: Placed, legs: Sequence[Leg | None], updates: int, log: Log
) -> tuple[Placed, bool]:
    """One call of the program, entered in the log."""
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
            values = {name: _to_json(column[index]) for name, column in metrics.items()}
            when = {"update": log.clock, "phase": leg.phase}
            log.records[index].append(job.names[index] | when | values)
    return placed, bool(is_due.any())


def _to_json(value: np.generic) -> bool | float | None:
    if isinstance(value, np.bool_):
        return bool(value)
    # Through text, for the shortest decimal that gives this float32 back.
    return float(str(value)) if math.isfinite(value.item()) else None


def _updates_left(legs: Sequence[Leg | None], clock: int) -> int:
    return sum(leg.latest_end - clock for leg in legs if leg)


def _status(log: Log, legs: Sequence[Leg | None]) -> str:
    latest = [records[-1]["accuracy"] or 0 for records in log.records]
    return (
        f"update {log.clock:,}, {sum(map(bool, legs))}/{len(legs)} running, "
        f"accuracy {min(latest):.2f}-{max(latest):.2f}"
    )
