"""Times six branches of our test beside the same work in PyTorch, in turns, on this machine.

python -m benchmarks.speed --quick --json=speed.json

It needs PyTorch: pip install ".[benchmark]"
"""

import importlib.util
import json
import math
import os
import pathlib
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.work import BRANCHES, Style, Variant, Work
from benchmarks.workers import Team, call_apart
from launch import _command
from plateau_jax.errors import UsageError, unknown
from plateau_jax.report.progress import say
from plateau_jax.report.text import Summary, Table

_CASES = ("mqar:small", "graded:small", "mqar:paper", "graded:paper")
_PRECISIONS = ("float32", "tensorfloat32", "bfloat16")
_VARIANTS: dict[str, dict[str, Any]] = {
    "exact replay off": {"exact_replay": False},
    "loops not unrolled": {"xla_flags": "--xla_gpu_command_buffer_unroll_loops=false"},
    "command buffers off": {"xla_flags": "--xla_gpu_enable_command_buffer="},
    "24 branches": {"branches": 24},
    "96 branches": {"branches": 96},
}
QUICK = _command.switch("quick", False, "Fewer rounds, and only the peers that have been best.")
CASE = _command.repeated("case", f"Only these, of {', '.join(_CASES)}. Repeatable.")
JSON = _command.text("json", None, "A file to write the figures to, after each case.")
PRECISION = _command.text("precision", "float32", "Or tensorfloat32 or bfloat16, for both sides.")
PEERS = _command.switch("peers", True, "--nopeers times our side alone, with no PyTorch.")
VARIANTS = _command.switch("variants", False, f"Also time ours with: {'; '.join(_VARIANTS)}.")

_OURS = "ours"
_SECONDS_A_TURN = 1.0  # as long as a job's calls


class _Entry(NamedTuple):
    """Describes one contender: one way to do the work, in JAX or in PyTorch."""

    name: str
    kind: str  # its `module.Class`
    shares: list[tuple[Any, ...]]  # the arguments of each of its processes
    flops: float  # of one update
    branches: int = BRANCHES


def main() -> None:
    for case in {*CASE.value} - {*_CASES}:
        raise unknown("case", case, _CASES)
    if PRECISION.value not in _PRECISIONS:
        raise unknown("precision", PRECISION.value, _PRECISIONS)
    if PEERS.value and not importlib.util.find_spec("torch"):
        raise UsageError('The peer needs PyTorch: pip install ".[benchmark]", or pass --nopeers.')
    # The peer uses one GPU, so we do too.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine = _machine()
    usual = _CASES[2:] if QUICK.value and machine["is_gpu"] else _CASES
    figures: dict[str, Any] = {"machine": machine, "precision": PRECISION.value, "cases": []}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that compiling is timed
        _save(figures)  # a bad --json fails before any wait
        for case in CASE.value or usual:
            figures["cases"].append(_measure(*case.split(":"), machine=machine))
            _save(figures)
    print(_summarise(figures))


def _save(figures: dict[str, Any]) -> None:
    if JSON.value:
        pathlib.Path(JSON.value).write_text(json.dumps(figures, indent=2) + "\n")


def _machine() -> dict[str, Any]:
    machine: dict[str, Any] = call_apart("ours.machine", PRECISION.value)
    machine["processor"] = _processor_name()
    if PEERS.value:
        where = (1, "cuda") if machine["is_gpu"] else (machine["devices"], "cpu")
        theirs = call_apart("peer.machine", *where, PRECISION.value)
        machine |= theirs | {"peak_flops": max(machine["peak_flops"], theirs["peak_flops"])}
    return machine


def _processor_name() -> str:
    """Names the CPU. A virtual machine may hide that, so on Linux its family and model come too."""
    listing = pathlib.Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def _line_up(task: str, preset: str, work: Work, machine: dict[str, Any]) -> Iterator[_Entry]:
    """Yields the contenders: ours, and then PyTorch's."""
    flops = work.flops(saves_first=work.has_small_vocabulary, saves_last=True)
    ways: dict[str, dict[str, Any]] = {_OURS: {}}
    if not QUICK.value:
        ways[f"{_OURS}, one after another"] = {"in_turn": True}
    if VARIANTS.value:
        ways |= {f"{_OURS}, {name}": changes for name, changes in _VARIANTS.items()}
    for name, changes in ways.items():
        variant = Variant(PRECISION.value, **changes)
        yield _Entry(name, "ours.Ours", [(task, preset, variant)], flops, variant.branches)
    if PEERS.value:
        yield from _peers(work, machine)


def _peers(work: Work, machine: dict[str, Any]) -> Iterator[_Entry]:
    is_gpu = machine["is_gpu"]
    cores, device = (1, "cuda") if is_gpu else (machine["devices"], "cpu")
    most = min(cores, BRANCHES)
    # Each is a style and a number of processes. Our savings do not always make PyTorch faster.
    ways = [(Style(compiled=True), most), (Style(compiled=True, savings=False), most)]
    if is_gpu or not QUICK.value:
        ways += [
            (Style(compiled=True, ensemble=True), 1),
            (Style(compiled=False, ensemble=True), 1),
        ]
    if not QUICK.value:
        ways += [
            (Style(compiled=True), 1),
            (Style(compiled=False), most),
            (Style(compiled=False), 1),
        ]
    for style, processes in dict.fromkeys(ways):
        name = "torch.compile" if style.compiled else "eager"
        if style.ensemble:
            name += ", vmap"
        elif processes > 1:
            name += ", a process a core"
        if not style.savings:
            name += ", no savings"
        shares = [len(range(first, BRANCHES, processes)) for first in range(processes)]
        arguments = [(work, share, cores // processes, device, style) for share in shares]
        flops = work.flops(
            saves_first=style.savings and work.has_small_vocabulary,
            saves_last=style.savings and work.has_few_scored,
        )
        yield _Entry(name, "peer.Peer", arguments, flops)


def _measure(task: str, preset: str, *, machine: dict[str, Any]) -> dict[str, Any]:
    work = call_apart("ours.describe_work", task, preset, {"precision": PRECISION.value})
    teams = {}
    failures = {}
    flops = {}
    for name, kind, shares, own_flops, branches in _line_up(task, preset, work, machine):
        flops[name] = own_flops
        say(f"{task}, {preset}: preparing {name}.")
        try:
            teams[name] = Team(kind, shares, branches)
        except Exception as error:  # as when torch.compile finds no compiler, or memory runs out
            if name == _OURS:
                raise
            failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    rates = _race(teams, work.settings["evaluation.every"])
    contenders = {}
    for name, team in teams.items():
        rate = statistics.median(rates[name])
        contenders[name] = {
            "rate": rate,
            "spread": [min(rates[name]), max(rates[name])],
            "compile_seconds": team.compile_seconds,
            "share_of_peak": rate * flops[name] / machine["peak_flops"],
            "peak_bytes": team.close(),
        }
    peers = {name: c["rate"] for name, c in contenders.items() if not name.startswith(_OURS)}
    ours = contenders[_OURS]["rate"]
    best = max(peers, key=peers.__getitem__, default=None)
    ratios = [a / b for a, b in zip(rates[_OURS], rates[best], strict=True)] if best else []
    return {
        "task": task,
        "preset": preset,
        "ours": ours,
        "peer": best and peers[best],
        "ratio": best and ours / peers[best],
        "ratio_spread": best and [min(ratios), max(ratios)],
        "best_peer": best,
        "peer_products_over_ours": best and flops[best] / flops[_OURS],
        "contenders": contenders,
        "failures": failures,
    }


def _race(teams: dict[str, Team], every: int) -> dict[str, list[float]]:
    """Returns each team's updates a second in each round, with an evaluation `every` so many."""
    lengths = {}
    rates: dict[str, list[float]] = {name: [] for name in teams}
    for name, team in teams.items():
        team.time("train", 2 * team.block)  # CUDA graphs are recorded in later calls than the first
        blocks = _SECONDS_A_TURN / team.time("train", team.block)
        lengths[name] = team.block * math.ceil(min(blocks, every / team.block))
    evaluations = {name: team.time("evaluate") for name, team in teams.items()}
    for _ in range(5 if QUICK.value else 11):
        for name, team in teams.items():
            time.sleep(0.05)  # the last one's threads spin for a while
            update = team.time("train", lengths[name]) / lengths[name]
            if evaluations[name] < _SECONDS_A_TURN:  # a longer one is timed well enough once
                evaluations[name] = team.time("evaluate")
            rates[name].append(team.branches / (update + evaluations[name] / every))
    return rates


def _row(name: str, contender: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{contender['rate']:,.1f}",
        "{:,.1f}-{:,.1f}".format(*contender["spread"]),
        f"{contender['compile_seconds']:.0f} s",
        f"{contender['share_of_peak']:.0%}",
        f"{contender['peak_bytes'] / 1e9:.2f} GB",
    ]


def _summarise(figures: dict[str, Any]) -> Summary:
    machine = figures["machine"]
    tables = []
    findings = []
    header = ["", "updates/s", "spread", "compile", "of peak", "memory"]
    for case in figures["cases"]:
        title = f"{case['task']}, {case['preset']}"
        rows = [_row(name, contender) for name, contender in case["contenders"].items()]
        tables.append(Table(title, header, rows))
        findings += [f"{title}: {name} failed. {why}" for name, why in case["failures"].items()]
        if case["ratio"]:
            spread = "{:.2f}-{:.2f}".format(*case["ratio_spread"])
            findings.append(
                f"{title}: {case['ratio']:.2f} ({spread}) times {case['best_peer']}, which does "
                f"{case['peer_products_over_ours']:.2f} times our matrix products."
            )
    versions = f"JAX {machine['jax']}" + (f", PyTorch {machine['torch']}" if PEERS.value else "")
    peak = (
        f"The matmul peak at {figures['precision']} is {machine['peak_flops'] / 1e9:,.0f} GFLOP/s."
    )
    context = [f"Processor: {machine['processor']}.", peak]
    return Summary(f"Six branches on {machine['device']}, {versions}", findings, tables, context)


if __name__ == "__main__":
    _command.run(main)
