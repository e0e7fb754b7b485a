"""The built-in experiments. `docs/presets.md` has what each costs and what its baselines do."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from plateau_jax import config
from plateau_jax.errors import unknown
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.transformer import Transformer
from plateau_jax.optimizers import AdamW
from plateau_jax.store.run_folder import PathLike, RunFolder
from plateau_jax.tasks.base import Finite, Task
from plateau_jax.tasks.graded import Graded
from plateau_jax.tasks.mqar import Mqar, ZoologyMqar
from plateau_jax.verdict.settings import Baseline, Branching, Evaluation

_SMALL_MODEL = Transformer(layers=2, width=32, heads=2, mlp_ratio=0)
# The post does not state these. They fit its author's published curves: see docs/presets.md.
_PAPER_MODEL = Transformer(tied_embeddings=True)
_PAPER_ADAMW = AdamW(1e-4, weight_decay=0.1, warmup=100)
# What `paper` had in their place up to release 0.2.0. Folders begun then keep it.
_FIRST_RECIPE = {
    "model.tied_embeddings": False,
    "optimizer.warmup": 0,
    "optimizer.weight_decay": 0.01,
}

# For a user's file of rows, or their bare task. Either one replaces the task here.
FOR_ANY_ROWS = Experiment(
    ZoologyMqar(),
    Transformer(layers=2, width=64, heads=2, mlp_ratio=2),
    AdamW(1e-3),
    batch_size=32,
    evaluation=Evaluation(every=125),
    baseline=Baseline(seeds=(1, 2), updates=5000, checkpoint_every=250, branch_at=1000),
    test=Branching(cap=4000, retention=500, usual_wait=2000),
)

# The `small` presets were chosen by their baselines and controls, and frozen before any arm ran
# on these settings. Changing one to move a verdict would void what they are for.
_PRESETS = {
    "mqar": {
        "small": Experiment(
            Mqar(keys=80, values=16, pairs=10, loss_on="answers", distinct_values=True),
            _SMALL_MODEL,
            AdamW(2.5e-4),
            batch_size=32,
            evaluation=Evaluation(every=125),
            baseline=Baseline(
                seeds=(1, 2, 3, 4), updates=5000, checkpoint_every=250, branch_at=1000
            ),
            test=Branching(cap=4000, retention=500, usual_wait=2000),
        ),
        "paper": Experiment(
            Mqar(),
            _PAPER_MODEL,
            _PAPER_ADAMW,
            evaluation=Evaluation(every=250, hold=12),
            baseline=Baseline(seeds=(1,), updates=30_000, checkpoint_every=500, branch_at=5500),
            test=Branching(cap=60_000, retention=11_000, usual_wait=12_000),
        ),
    },
    "graded": {
        "small": Experiment(
            Graded(
                names=32,
                description_length=1,
                mentions=6,
                entity_mix=((6, 6, 1),),
                reported_buckets=(),
                introduced_first=6,
                verbatim_until=1000,
            ),
            _SMALL_MODEL,
            AdamW(1e-3),
            batch_size=32,
            evaluation=Evaluation(every=125),
            baseline=Baseline(seeds=(1, 2), updates=5000, checkpoint_every=250, branch_at=2000),
            test=Branching(cap=3000, retention=1000, usual_wait=1500),
        ),
        "paper": Experiment(
            Graded(loss_on="names"),
            _PAPER_MODEL,
            _PAPER_ADAMW,
            evaluation=Evaluation(every=1000),
            baseline=Baseline(updates=60_000, checkpoint_every=4000, branch_at=48_000),
            test=Branching(cap=20_000, retention=5000, usual_wait=12_000),
        ),
    },
    "zoology_mqar": {
        "small": Experiment(
            ZoologyMqar(vocab_size=256, length=64, pairs=8),
            _SMALL_MODEL,
            AdamW(1e-3),
            batch_size=32,
            evaluation=Evaluation(every=125),
            baseline=Baseline(
                seeds=(3, 4, 5, 6), updates=6000, checkpoint_every=250, branch_at=1500
            ),
            test=Branching(cap=6000, retention=1000, usual_wait=2000),
        ),
    },
}
TASKS = tuple(_PRESETS)
POSTS_TASKS = ("mqar", "graded")
_NPZ = "FILE.npz"  # stands for any file of rows, which replaces the preset's task
_SIZES = _PRESETS | {_NPZ: {"small": FOR_ANY_ROWS, "paper": _PRESETS["mqar"]["paper"]}}


def preset(
    task: PathLike = "mqar", size: str = "small", settings: Mapping[str, Any] | None = None
) -> Experiment:
    """Returns a built-in experiment: a task, with a model, an optimizer and the rules of a test.

    Args:
        task: `mqar`, `graded`, `zoology_mqar`, or the path of a `.npz` file of rows.
        size: `small`, which two CPU cores can run, or `paper`, the size in the post.
            `zoology_mqar` has only `small`.
        settings: Changes by dotted path, as in `{"model.width": 64}`.

    Returns:
        The experiment, to pass as `experiment=` to `pj.train` or `pj.branch_test`.

    Raises:
        UsageError: If the task, the size or a setting is unknown, a value is out of range, or
            the file of rows cannot be read.

    Examples:
        >>> import plateau_jax as pj
        >>> experiment = pj.preset("mqar", "small", {"model.width": 64})
        >>> experiment.model.width
        64
    """
    if str(task).lower().endswith(".npz"):
        experiment = _with_rows_from(task, size)
    else:
        experiment = _look_up(str(task), size)
    return experiment.override(settings or {})


def _look_up(task: str, size: Any) -> Experiment:
    if task not in _SIZES:
        raise unknown("task", task, _SIZES)
    if size not in _SIZES[task]:
        raise unknown(f"{task} preset", size, _SIZES[task])
    return dataclasses.replace(_SIZES[task][size], preset=size)


def _with_rows_from(file: PathLike, size: str) -> Experiment:
    task = Task.from_npz(file)
    base = _look_up(_NPZ, size)
    batch_size = min(base.batch_size, len(task.training_rows.tokens))
    return dataclasses.replace(base, task=task, batch_size=batch_size)


def task_flag(experiment: Experiment) -> str | None:
    """Returns the `task` from which `preset` can build the experiment, given its settings.

    It is None if the experiment has a user's code, which no settings can describe.
    """
    task = experiment.task
    if experiment.metric or experiment.eval_params:
        return None
    if type(experiment.model) is not Transformer or type(experiment.optimizer) is not AdamW:
        return None
    if isinstance(task, Finite):
        return str(task.file) if task.file else None
    return task.name if type(task) in (Mqar, Graded, ZoologyMqar) else None


def rebuild(flag: str, description: Mapping[str, Any]) -> Experiment:
    """Builds an experiment again from its `task_flag` and its `describe()`."""
    base = preset(flag, description["preset"] or "small")
    paths = config.settable(config.flatten(base))
    stored = config.added_defaults(base) | dict(description)
    return base.override({path: stored[path] for path in paths if path in stored})


def first_recipe(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings that turn a `paper` experiment into that of release 0.2.0."""
    if experiment.preset != "paper" or not task_flag(experiment):
        return {}
    is_graded = isinstance(experiment.task, Graded)
    return _FIRST_RECIPE | ({"task.loss_on": "answers"} if is_graded else {})


def with_settings(
    experiment: Experiment, settings: Mapping[str, Any], out: PathLike | None
) -> Experiment:
    """Applies a user's settings, on top of the first `paper` recipe if `out` was begun with it."""
    recipe = first_recipe(experiment)
    if recipe and out is not None and RunFolder(out).is_run:
        job = RunFolder(out).require_config()["job"]
        as_begun = experiment.override({**recipe, **settings})
        identity = as_begun.identity()
        if all(job.get(path) == identity.get(path) for path in recipe):
            return as_begun
    return experiment.override(settings)


def changes_from_preset(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings in which an experiment differs from the preset that it came from."""
    name = _NPZ if isinstance(experiment.task, Finite) else experiment.task.name
    if experiment.preset not in _SIZES.get(name, ()):
        return {}
    original = config.flatten(_look_up(name, experiment.preset))
    del original["test.fresh_optimizer"], original["test.stop"]  # a test fills them in
    return config.changes_from(original, experiment)
