"""Checks that a change leaves the output of every command as it was.

git worktree add ../before main
python -m scripts.compare_outputs record ../before /tmp/old
python -m scripts.compare_outputs record . /tmp/new
python -m scripts.compare_outputs compare /tmp/old /tmp/new

Record both on one machine, one after the other. Timings and the git commit are ignored.
"""

import argparse
import difflib
import importlib.metadata
import json
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

# One layer cannot learn the lookup, so the first of these stays on the plateau.
_SMALL = "model.layers=1 model.width=16 batch_size=16 test.usual_wait=48"
_SETTINGS = {
    "STUCK": f"""{_SMALL} task.keys=16 task.pairs=7 task.distinct_values=false
        optimizer.learning_rate=0.01 evaluation.every=50 evaluation.rows=256 plateau.flatness=0.2
        baseline.checkpoint_every=50 baseline.branch_at=400 test.cap=120 test.retention=60""",
    "GRADED": f"""{_SMALL} task.words_per_property=32 task.properties=8 task.verbatim_until=10
        evaluation.every=10 evaluation.rows=32 baseline.checkpoint_every=10""",
}

# A command's name, then its words. Later commands read what earlier ones wrote.
_COMMANDS = """
train: train $STUCK --seeds=1,2 --cap=400 --out=stuck
train_extended: train $STUCK --seeds=1,2 --cap=450 --out=stuck
train_graded: train --task=graded $GRADED --seeds=1,2 --cap=30 --arm=mastery_gate --out=graded
train_early_check: train --experiment=table.py --seeds=1,2 --cap=400 --arm=longer
    --early_check=accuracy,0.5,200 --out=early
train_dry_run: train $STUCK --dry_run
test_own_baseline: branch_test $STUCK --seeds=1,2 --set=baseline.updates=450 --arm=repeats
test_checkpoint: branch_test --checkpoint=stuck --arm=repeats --out=first
test_more_orders: branch_test --checkpoint=stuck --arm=repeats --first_order=4 --out=second
test_screen: branch_test --checkpoint=stuck:seed=2,update=400 --orders=1 --cap=20 --retention=10
    --arm=length_ramp --arm=fixed_map --arm=placebo --arm=muon+weight_noise --arm=half_rate
    --arm=sharpen+score_noise --arm=attention_dropout --arm=supervise_attention
    --arm=shrink_perturb --arm=nudge:size=1e-6/1e-3 --out=screen
test_borrowing: branch_test --checkpoint=stuck --arm=swap_half:at=450 --arm=matched_adamw
    --stop=decided --cap=50
test_graded: branch_test --checkpoint=graded/checkpoints/20 --arm=reuse_words --orders=1 --cap=20
    --retention=0
test_foreign: branch_test --experiment=table.py --checkpoint=foreign --arm=longer:factor=0.5/4/6
    --out=passing
test_foreign_decided: branch_test --experiment=table.py --checkpoint=foreign --stop=decided
    --arm=longer:factor=0.5/4 --out=decided
test_own_task: branch_test --experiment=own_task.py --arm=knob:asked=3 --dry_run
test_finished: branch_test --checkpoint=stuck --arm=repeats --out=first
report_train: report graded
report_test: report passing
report_old_test: report old/test
report_old_pool: report old/pool
pool_joined: report first second --out=joined
pool_apart: report first first screen passing decided stuck nowhere
judge_own_run: judge passing
judge_own_curves: judge first/metrics.jsonl
judge_retention: judge even.csv --copy_level=0.1
judge_flags: judge uneven.csv --retention_from=2400 --cap=2000 --hold=2
judge_uneven: judge uneven.csv --copy_level=0.1
judge_takeoffs: judge takeoffs.csv --retention_floor=0.9
diagnose_train: diagnose stuck --set=reads.questions=16
diagnose_checkpoint: diagnose graded:seed=2,update=20 --set=reads.questions=16
diagnose_test: diagnose first:order=1 --arm=repeats --set=reads.questions=16
diagnose_own_code: diagnose passing --experiment=table.py --out=diagnosis
diagnose_logs: diagnose uneven.csv --copy_level=0.1
check_lever: check --experiment=table.py
check_model: check --experiment=own_model.py
reproduce: reproduce $STUCK --seeds=1,2 --set=baseline.updates=450 --study=repeats.sooner
reproduce_from_evidence: reproduce --out=results/small
arm_help: branch_test --arm=help
flag_help: judge --help
bad_flag: train --sedes=1
bad_setting: train --set=model.widht=8
bad_value: train --cap=-5
bad_arm: branch_test --arm=moun
bad_dose: branch_test --arm=muon:lr=-1
bad_pair: branch_test --arm=muon+fresh_adamw
bad_update: branch_test --checkpoint=stuck:seed=1,update=7 --arm=muon
bad_loan: branch_test --checkpoint=stuck --arm=swap_half:at=900
bad_change: branch_test --checkpoint=stuck --arm=muon --set=model.width=8
bad_folder: branch_test --checkpoint=stuck --arm=muon --out=first
bad_foreign: branch_test --checkpoint=foreign --arm=muon
bad_study: reproduce --study=noize
bad_metric: judge even.csv --metric=acuracy
bad_control: judge even.csv --control=adam
bad_retention: judge even.csv --retention_from=1000
bad_run: report nowhere
bad_logs: diagnose takeoffs.csv
"""

# A lookup table that learns x -> x + 1 after a wait, so that branches take off in seconds.
_TABLE = '''
import dataclasses, pathlib
import jax, jax.numpy as jnp, optax, orbax.checkpoint as ocp
import plateau_jax as pj

def sample(key):
    shown = jax.random.randint(key, (), 0, 16)
    return jnp.stack([shown, (shown + 1) % 16]), jnp.array([False, True])

def init(key):
    handicap = 2.5 * jnp.roll(jnp.eye(16), 1, axis=1)
    return {"table": 0.05 * jax.random.normal(key, (16, 16)) - handicap}

@dataclasses.dataclass(frozen=True)
class Longer(pj.Lever):
    """Multiplies every step by `factor`."""

    name = "longer"
    factor: float = 4.0

    def update(self, updates, seen, now):
        return jax.tree.map(lambda step: self.factor * step, updates), now.state

def experiment():
    model = pj.Model.from_functions(init, lambda params, tokens: params["table"][tokens])
    whole = pj.Experiment(pj.Task.from_sampler(sample, 16), model, optax.adam(0.005), 16)
    return whole.override(
        {"evaluation.every": 20, "evaluation.rows": 64, "test.cap": 600, "test.retention": 100}
    )

if __name__ == "__main__":
    with ocp.StandardCheckpointer() as saver:
        tree = {"params": init(jax.random.key(0)), "step": 10}
        saver.save(pathlib.Path("foreign").absolute(), tree)
'''

_TAKEOFFS = {
    "control": (1500, 1900, 9000),
    "fast": (400, 500, 700),
    "mixed": (600, 1700, 9000),
    "forgets": (300, 500, 600),
}
# Default folders are named by the absolute paths of their inputs, so every recording is made here.
_SCRATCH = pathlib.Path(tempfile.gettempdir(), "plateau_jax_recording")
_IGNORED_FIELD = re.compile(r"git_commit|.*seconds.*")
_TIMING = re.compile(r"\d[\d,.]*\s(s|min|h|days|a second)\b")
_TIMED_TABLE = re.compile(r"ms an update.*?(\n\n|</table>)", re.DOTALL)  # also in result.json
_LINES_A_FILE = 30


def record(checkout: pathlib.Path, folder: pathlib.Path) -> None:
    """Runs every command on the checkout's code, and keeps all that it writes and prints."""
    if folder.exists():
        sys.exit(f"{folder} exists. Name a new folder.")
    if _SCRATCH.exists():
        sys.exit(f"{_SCRATCH} exists. Wait for that recording, or remove it if it was cut short.")
    _SCRATCH.mkdir()
    (_SCRATCH / "printed").mkdir()
    _write_inputs(checkout, _SCRATCH / "work")
    _run("save_foreign", ["table.py"], checkout)
    for name, words in _commands().items():
        _run(name, words, checkout)
    shutil.move(_SCRATCH, folder)


def _commands() -> dict[str, list[str]]:
    """Returns the interpreter's arguments for each command."""
    text = _COMMANDS.replace("\n    ", " ")
    for name, settings in _SETTINGS.items():
        text = text.replace(f"${name}", " ".join(f"--set={item}" for item in settings.split()))
    commands = {}
    for line in text.strip().splitlines():
        name, _, words = line.partition(": ")
        commands[name] = shlex.split(f"-m launch.{words}")
    return commands


def _write_inputs(checkout: pathlib.Path, work: pathlib.Path) -> None:
    work.mkdir(parents=True)
    for source, target in {"results": "results", "tests/format_1": "old", "examples": "."}.items():
        for path in (checkout / source).rglob("*"):
            if path.is_file():  # copied one by one, since the checkout may be read-only
                copy = work / target / path.relative_to(checkout / source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    (work / "table.py").write_text(_TABLE)
    (work / "even.csv").write_text(_curves(is_even=True))
    (work / "uneven.csv").write_text(_curves(is_even=False))
    lines = ["arm,takeoff,final"]
    for arm, takeoffs in _TAKEOFFS.items():
        lines += [f"{arm},{at},0.97" if at < 4000 else f"{arm},>4000,0.1" for at in takeoffs]
    (work / "takeoffs.csv").write_text("\n".join(lines) + "\n")


def _curves(is_even: bool) -> str:
    """Returns made-up curves as CSV. Uneven ones have no phases, and sparse or short controls."""
    lines = ["arm,order,step,accuracy,loss" + (",phase" if is_even else "")]
    for arm, takeoffs in _TAKEOFFS.items():
        for order, takeoff in enumerate(takeoffs, 1):
            steps = range(0, 3001, 100)
            if arm == "control" and not is_even:
                steps = range(0, 601 if order == 3 else 3001, 100 * order)
            for step in steps:
                has_skill = step >= takeoff and not (arm == "forgets" and step > 2600)
                jitter = step * (order + len(arm)) % 17 / 2000
                accuracy = jitter + (0.98 if has_skill else 0.1)
                line = f"{arm},{order},{step},{accuracy:.4f},{2.5 * (1 - accuracy):.4f}"
                phase = "retention" if step > 2400 else "treatment"
                lines.append(f"{line},{phase}" if is_even else line)
    return "\n".join(lines) + "\n"


def _run(name: str, words: list[str], checkout: pathlib.Path) -> None:
    xla_flags = "--xla_backend_optimization_level=0"  # tiny programs spend their time compiling
    if importlib.metadata.version("jax").startswith("0.10."):
        xla_flags += " --xla_cpu_use_fusion_emitters=false"
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "PLATEAU_JAX_CACHE": str(_SCRATCH / "cache"),
        "XLA_FLAGS": xla_flags,
    }
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, *words],
        cwd=_SCRATCH / "work",
        env=environment,
        capture_output=True,
        text=True,
    )
    # Of a command that ran, standard error is progress, which depends on the machine's speed.
    said = done.stderr.splitlines(keepends=True)
    if done.returncode == 0:
        said = [line for line in said if line.startswith("Warning")]
    printed = f"Exit status {done.returncode}\n{done.stdout}{''.join(said)}"
    printed = printed.replace(str(checkout), "CHECKOUT")
    (_SCRATCH / "printed" / f"{name}.txt").write_text(printed)
    print(f"{name}: status {done.returncode}, {time.monotonic() - started:.0f} s", flush=True)


def compare(old: pathlib.Path, new: pathlib.Path) -> int:
    """Prints each difference, and returns how many files differ by more than an added field."""
    old_files = _files(old)
    new_files = _files(new)
    for side, names in (("old", old_files - new_files), ("new", new_files - old_files)):
        for name in sorted(names):
            print(f"Only in the {side} recording: {name}")
    differing = len(old_files ^ new_files)
    added: set[str] = set()
    for name in sorted(old_files & new_files):
        lines = _differences(name, old, new, added)
        if lines:
            differing += 1
            print(f"\n{name}", *lines[:_LINES_A_FILE], sep="\n  ")
        if lines[_LINES_A_FILE:]:
            print(f"  and {len(lines) - _LINES_A_FILE} more lines")
    if added:
        print("\nAdded fields:", *sorted(added), sep="\n  ")
    print(f"\n{differing} of {len(old_files | new_files)} files differ.")
    return differing


def _files(folder: pathlib.Path) -> set[str]:
    """Returns the files to compare. A checkpoint's manifest has a hash that stands for the rest."""
    if not (folder / "printed").is_dir():
        sys.exit(f"{folder} is not a recording.")
    names = set()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        is_output = path.suffix in (".txt", ".json", ".jsonl", ".html", ".png")
        is_scratch = name.startswith("cache/xla/") or "commit_success" in name
        is_manifest = path.name == "metadata" and "/resume/" not in name  # saves hold timings
        if (is_output or is_manifest) and not is_scratch:
            names.add(name)
    return names


def _differences(name: str, old: pathlib.Path, new: pathlib.Path, added: set[str]) -> list[str]:
    if name.endswith(".png"):
        is_same = (old / name).read_bytes() == (new / name).read_bytes()
        return [] if is_same else ["The figures differ."]
    before = _read(old / name)
    after = _read(new / name)
    if name.endswith((".json", "metadata")):
        kind = pathlib.Path(name).name
        return list(_changed_values(json.loads(before), json.loads(after), kind, added))
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm="")
    return [line for line in list(lines)[2:] if not line.startswith("@@")]


def _read(path: pathlib.Path) -> str:
    """Returns a file's text, without what differs from one recording to the next."""
    text = path.read_text()
    if path.suffix in (".txt", ".html"):
        text = re.sub(r"base64,[\w+/=]+", "base64,", text)
        text = _TIMED_TABLE.sub("", _TIMING.sub("TIME", text))
    return text


def _changed_values(old: Any, new: Any, path: str, added: set[str]) -> Iterator[str]:
    """Yields each value that was changed or removed, and notes each new field in `added`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new.keys() - old.keys():
            added.add(re.sub(r"\[\d+\]", "[]", f"{path}.{key}"))
        for key in old:
            if key not in new:
                yield f"{path}.{key} was removed"
            elif not _IGNORED_FIELD.fullmatch(key):
                yield from _changed_values(old[key], new[key], f"{path}.{key}", added)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changed_values(pair[0], pair[1], f"{path}[{index}]", added)
    elif old != new:
        yield f"{path} was {old!r:.300}, and is {new!r:.300}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("first", type=pathlib.Path, help="the checkout, or the old recording")
    parser.add_argument("second", type=pathlib.Path, help="the new recording")
    options = parser.parse_args()
    if options.action == "record":
        record(options.first.resolve(), options.second.resolve())
    elif compare(options.first.resolve(), options.second.resolve()):
        sys.exit(1)


if __name__ == "__main__":
    main()
