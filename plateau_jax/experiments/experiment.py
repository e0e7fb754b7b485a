"""Defines `Experiment`: a task, a model, an optimizer, and the settings of the method."""

import copy
import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax

from plateau_jax import config, devices, keys
from plateau_jax.config import Settings, setting
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.errors import UsageError, users_code
from plateau_jax.models import probing
from plateau_jax.models.base import Model, Params, Scores, attend, shapes_by_path
from plateau_jax.models.losses import LossModel, wrap_loss
from plateau_jax.models.parts import Found, check_parts, find_parts
from plateau_jax.models.transformer import Transformer
from plateau_jax.models.usage import Layout, Usage, trace_usage
from plateau_jax.optimizers import AdamW
from plateau_jax.optimizers import probe as optimizer_probe
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.optimizers.probe import CLOCKS, Adam, Behaviour, LeafRule
from plateau_jax.store.run_folder import fingerprint
from plateau_jax.tasks.base import Batch, Task
from plateau_jax.tasks.examples import Examples, SampledExamples, StoredExamples
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.settings import Baseline, Branching, Evaluation

_MOST_EVALUATED = 8192  # of a user's held-out examples, by default
OPTIMIZER_CONTRACT = (
    "An optimizer is called as init(params) and update(gradients, state, params, value=loss). So "
    "one that runs the loss itself, as optax.lbfgs does, or needs its own type of weights, as "
    "optax.lookahead does, cannot be used."
)
# For each part of an experiment: its allowed types, and an example for the error message.
_PARTS: dict[str, tuple[Any, str]] = {
    "task": (Task, "pj.Task.from_sampler(sample, vocab_size)"),
    "model": (
        Model,
        "pj.Transformer(), pj.Model.from_linen(module) or pj.Model.from_functions(init, apply)",
    ),
    "optimizer": ((AdamW, optax.GradientTransformation, optax.MultiSteps), "optax.adamw(1e-3)"),
}


class File(NamedTuple):
    """The file that an experiment came from, as it was read."""

    path: pathlib.Path
    source: bytes
    imports: Mapping[str, bytes]  # the user's files beside it that it imports, by relative path
    levers: Mapping[str, Any]  # the lever classes that it defines, by name
    settings: Mapping[str, Any]  # as the file gave them, before any override


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment(Settings):
    """Holds everything that the branches of one run have in common.

    It is frozen, and checked when it is made. Build one with `from_loss`, or from a task of token
    rows and a model, or get one from `pj.preset`. Change a setting with `override`.

    A lever gets the experiment as an argument of `resolve`, `init` and `check`, and as
    `now.experiment`, `seen.experiment` or `at.experiment` in its other hooks. It is never traced,
    so a hook may branch on it with `if`. A lever may read the attributes below, and use `init`,
    `shapes`, `hidden_matrices`, `tapped_layers`, `row_length`, `transform` and `stated_rate`.
    The other members, apart from `override` and `describe`, are internal.

    Attributes:
        task: The `pj.Task` that rows are drawn from.
        model: The `pj.Model` to train.
        optimizer: An optax transform. A preset has an AdamW whose numbers are settings, such as
            `optimizer.learning_rate`.
        batch_size: Rows in each update.
        learning_rate: The rate or schedule that you gave the optax transform. It does not change
            the transform. Levers that bring their own optimizer take their default rate and their
            schedule from it.
        weight_decay: The transform's weight decay, for those levers too. Adam's is found without
            it.
        accumulate: How many batches make one step under `optax.MultiSteps`, for those levers too.
        eval_params: `eval_params(opt_state, params)` returns the weights to evaluate, such as a
            moving average, or `optax.contrib.schedule_free_eval_params`. Default: those trained.
        metric: What decides takeoff, with its goal. Default, for token rows: their accuracy.
        evaluation: How often to evaluate, on how many rows, and how long a takeoff must hold.
        baseline: How to train the runs that a test branches from.
        plateau: When a run counts as stuck on the plateau.
        test: The defaults of a branch test, such as its cap and its retention.
        precision: `float32`, `tensorfloat32` or `bfloat16`. `tensorfloat32` lets a GPU round the
            inputs of each matrix product. `bfloat16` does that too, and keeps the built-in model's
            activations in that type. Its weights, the optimizer, the norms' sums, the softmax and
            the loss stay in float32.
        exact_replay: If false, a GPU may use kernels whose results vary from run to run.
        tile_width: How many branches share one `vmap`. None chooses by the hardware.
        preset: The size of the preset that the experiment started from. It is only a label.

    Raises:
        UsageError: If a part has the wrong type, a setting is out of range, or two do not fit.

    Examples:
        >>> import optax
        >>> import plateau_jax as pj
        >>> task = pj.preset("mqar").task
        >>> experiment = pj.Experiment(
        ...     task, pj.Transformer(), optax.adamw(1e-3), batch_size=32, learning_rate=1e-3
        ... )
        >>> experiment.stated_rate
        0.001
    """

    task: Task
    model: Model
    optimizer: AdamW | optax.GradientTransformation
    batch_size: int = setting(64, at_least=1, at_most=65_536)
    _: dataclasses.KW_ONLY
    learning_rate: float | Callable[..., Any] | None = setting(None, at_least=0)
    weight_decay: float | None = setting(None, at_least=0)
    accumulate: int = setting(1, at_least=1, added=True)
    eval_params: Callable[..., Any] | None = setting(None, added=True)
    metric: Metric | None = setting(None, added=True)
    evaluation: Evaluation = dataclasses.field(default_factory=Evaluation)
    baseline: Baseline = dataclasses.field(default_factory=Baseline)
    plateau: PlateauRule = dataclasses.field(default_factory=PlateauRule)
    test: Branching = dataclasses.field(default_factory=Branching)
    precision: Literal["float32", "tensorfloat32", "bfloat16"] = "float32"
    exact_replay: bool = True
    tile_width: int | None = setting(None, at_least=1, at_most=1024)
    preset: Literal["small", "paper"] | None = None

    @classmethod
    def from_loss(
        cls,
        init: Callable[..., Any],
        loss: Callable[..., Any],
        *,
        optimizer: optax.GradientTransformation,
        metric: Metric | None = None,
        sample: Callable[..., Any] | None = None,
        data: tuple[Any, Any] | None = None,
        batch_size: int = 64,
        name: str = "own_task",
        knobs: Mapping[str, float] | None = None,
        parts: Mapping[str, Any] | None = None,
        learning_rate: float | Callable[..., Any] | None = None,
        weight_decay: float | None = None,
        accumulate: int = 1,
        eval_params: Callable[..., Any] | None = None,
    ) -> "Experiment":
        """Makes an experiment from any loss function, on any kind of example.

        Args:
            init: `init(key)` returns the weights: a pytree of arrays, Linen variables, an NNX
                module or an Equinox module. They may hold no state that training changes.
            loss: `loss(params, batch, key)` returns the mean loss, or that and a dictionary of
                other scalars, all of which are logged. `params` has the type that `init` returns.
                `key` is a random key in training, and None in evaluation.
            optimizer: An optax transform.
            metric: What decides takeoff, and its goal, as in `pj.Metric("loss", goal=0.0)`.
            sample: `sample(key, **knobs)` returns one example, as any pytree of arrays. JAX must
                be able to trace it.
            data: In place of `sample`: the training set and the held-out set, as two pytrees of
                arrays with the examples along their first axes.
            batch_size: Examples in each update.
            name: The task's name in results.
            knobs: The sampler's arguments that a lever may change, with their ordinary values.
                Default: its numeric default arguments.
            parts: As in `Model.from_functions`.
            learning_rate: The optimizer's rate or schedule, for the levers that must follow it.
            weight_decay: Likewise its weight decay, unless it is Adam.
            accumulate: Likewise how many batches make one step under `optax.MultiSteps`.
            eval_params: `eval_params(opt_state, params)` returns the weights to evaluate.

        Returns:
            The experiment. Its code is first run and checked when a job uses it.

        Raises:
            UsageError: If an argument is missing or of the wrong kind, or the data's arrays have
                unequal lengths.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> import optax
            >>> import plateau_jax as pj
            >>> def sample(key):
            ...     x = jax.random.normal(key, (4,))
            ...     return x, x.sum()
            >>> def loss(params, batch, key):
            ...     x, y = batch
            ...     return jnp.square(x @ params["w"] - y).mean()
            >>> experiment = pj.Experiment.from_loss(
            ...     init=lambda key: {"w": jnp.zeros(4)},
            ...     loss=loss,
            ...     sample=sample,
            ...     optimizer=optax.adam(1e-3),
            ...     metric=pj.Metric("loss", goal=0.0),
            ... )
        """
        if not isinstance(metric, Metric):
            raise UsageError(
                "State what decides takeoff, and its value once the task is learned, as in "
                "metric=pj.Metric('loss', goal=0.0)."
            )
        task: Examples
        evaluation = Evaluation()
        if sample is not None and data is None:
            task = SampledExamples(sample, knobs, name)
        elif data is not None and sample is None and knobs is None:
            task = StoredExamples(data, name)
            evaluation = Evaluation(rows=min(task.held_out_size, _MOST_EVALUATED))
        else:
            raise UsageError("Give either sample=, with any knobs=, or data=(training, held_out).")
        return cls(
            task,
            wrap_loss(init, loss, dict(parts or {})),
            optimizer,
            batch_size,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            accumulate=accumulate,
            eval_params=eval_params,
            metric=metric,
            evaluation=evaluation,
            test=Branching(retention_floor=metric.usual_floor),
        )

    def override(self, settings: Mapping[str, Any]) -> "Experiment":
        """Makes a copy with some settings changed.

        Args:
            settings: The new values, by dotted path. `describe` lists the paths.

        Returns:
            The new experiment. This one is unchanged.

        Raises:
            UsageError: If a path is unknown, or a value is out of range.

        Examples:
            >>> import plateau_jax as pj
            >>> pj.preset("mqar").override({"model.width": 64}).model.width
            64
        """
        return config.override(self, settings).from_file(self.file)

    def describe(self) -> dict[str, Any]:
        """Lists the settings, as a run folder records them.

        Returns:
            Every setting by its dotted path, the name of each part, and hashes that identify a
            user's own task and model.

        Examples:
            >>> import plateau_jax as pj
            >>> pj.preset("mqar").describe()["task"]
            'mqar'
        """
        names: dict[str, Any] = {
            "task": self.task.name,
            "model": type(self.model).__name__,
            "optimizer": type(self.optimizer).__name__,
        }
        hashes = {f"task.{name}": value for name, value in self.task.identity().items()}
        if not isinstance(self.model, Transformer):
            hashes["model.shapes"] = fingerprint(shapes_by_path(self.shapes[0]))
        if self.metric:
            names |= {"metric": self.metric.name, "metric.goal": self.metric.goal}
        return config.flatten(self) | names | hashes

    # What a lever may use.

    def init(self, key: jax.Array) -> tuple[Params, optax.OptState]:
        """Initialises the model and the optimizer.

        Args:
            key: The random key of the weights.

        Returns:
            Fresh parameters, and their optimizer state.

        Raises:
            UsageError: If the model's or the optimizer's `init` fails.
        """
        model = self.model
        if self.has_rows and not isinstance(model, Transformer):  # whose weights fit any length
            model = model.for_rows(self.row_length)
        with users_code("The model's init"):
            params = model.init(key, self.task.vocab_size, self.task.output_size)
        with users_code("The optimizer's init", OPTIMIZER_CONTRACT):
            return params, self.transform.init(params)

    @functools.cached_property
    def shapes(self) -> tuple[Params, optax.OptState]:
        """The parameters and the optimizer state, with a `jax.ShapeDtypeStruct` for each array."""
        return jax.eval_shape(lambda: self.init(keys.root("seed")))

    @functools.cached_property
    def hidden_matrices(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each weight matrix between embedding and unembedding, by path.

        Muon trains these, and the movement of the weights is measured on them. An array that
        stacks layers has the shape of one layer here.
        """
        return {matrix.path: matrix.shape for matrix in self.parts.matrices["hidden"]}

    @functools.cached_property
    def tapped_layers(self) -> list[int]:
        """The layers whose attention a lever can read and change."""
        layers = []

        def tap(scores: Scores) -> jax.Array:
            layers.append(scores.layer)
            return attend(scores)

        model = self.model
        if isinstance(model, LossModel):
            jax.eval_shape(
                functools.partial(model.metrics, tap=tap), self.shapes[0], self.batch_shapes
            )
        else:
            row = jax.ShapeDtypeStruct((1, self.row_length), "int32")
            jax.eval_shape(
                lambda params, at: model.logits(params, at, at, tap), self.shapes[0], row
            )
        return layers

    @property
    def row_length(self) -> int:
        """The number of tokens in the task's longest row."""
        if not self.has_rows:
            raise UsageError("The examples of from_loss are no rows of tokens, and have no length.")
        return max(rows.tokens.shape[1] for rows in self.batch_shapes)

    @functools.cached_property
    def transform(self) -> optax.GradientTransformationExtraArgs:
        """The optimizer as an optax transform. Its `update` accepts the loss as `value=`."""
        return _as_transform(self.optimizer)

    @property
    def stated_rate(self) -> float | Callable[..., Any] | None:
        """The optimizer's learning rate or schedule, or None if the experiment does not give it."""
        if isinstance(self.optimizer, AdamW):
            return self.optimizer.learning_rate
        return self.learning_rate

    # Internal: checks, identity and origin.

    def validate(self) -> None:
        for part, (allowed, example) in _PARTS.items():
            given = getattr(self, part)
            if not isinstance(given, allowed):
                raise UsageError(f"{part} must be one like {example}, not {type(given).__name__}.")
        check_parts(getattr(self.model, "parts", {}))
        if not (self.eval_params is None or callable(self.eval_params)):
            raise UsageError(
                "eval_params must be a function of the optimizer's state and the weights."
            )
        if self.test.keep_every % self.evaluation.every:
            raise UsageError(
                f"test.keep_every is {self.test.keep_every}. Make it a multiple of "
                f"evaluation.every, which is {self.evaluation.every}."
            )
        if isinstance(self.task, Examples) != isinstance(self.model, LossModel):
            raise UsageError("The task and the model of from_loss fit only each other.")
        is_stated = isinstance(self.metric, Metric) and self.metric.stuck is None
        if not is_stated and (self.metric is not None or not self.has_rows):
            raise UsageError("metric must be one like pj.Metric('loss', goal=0.0).")
        if self.precision == "bfloat16" and not isinstance(self.model, Transformer):
            raise UsageError(
                "precision=bfloat16 is for the built-in model. Give your own model's layers "
                "dtype=jnp.bfloat16, and set precision to float32 or tensorfloat32."
            )
        self.task.check_count("batch_size", self.batch_size)
        self.task.check_count("evaluation.rows", self.evaluation.rows)
        for name in ("learning_rate", "weight_decay"):
            if isinstance(self.optimizer, AdamW) and getattr(self, name) is not None:
                raise UsageError(f"{name} only describes an optax transform. Set optimizer.{name}.")

    def identity(self) -> dict[str, Any]:
        """Returns `describe()` without the newer settings that still have their default.

        This identifies a job, so a release that adds a setting still resumes old folders.
        """
        idle = config.idle_additions(self)
        return {path: value for path, value in self.describe().items() if path not in idle}

    @functools.cached_property
    def file(self) -> File | None:
        """The file that defined the experiment, if any.

        It is not a field, so `dataclasses.replace` drops it: that copy is no longer the file's.
        """
        return None

    def from_file(self, file: File | None) -> "Experiment":
        """Returns a copy that is marked as coming from this file."""
        marked = copy.copy(self)
        vars(marked)["file"] = file
        return marked

    def with_parts(self, **parts: Any) -> "Experiment":
        """Returns a copy, from the same file, with parts that a checkpoint has filled in."""
        return dataclasses.replace(self, **parts).from_file(self.file)

    # Internal: what follows from the settings and the parts.

    @property
    def has_rows(self) -> bool:
        """Whether it trains on rows of tokens, and not on a loss of the user's own."""
        return not isinstance(self.task, Examples)

    @property
    def metric_name(self) -> str:
        """The logged metric that decides takeoff."""
        return self.metric.name if self.metric else "accuracy"

    @property
    def schedule(self) -> optax.Schedule | None:
        """The learning rate at each step of the optimizer, or None if no schedule is stated."""
        rate = self.optimizer.schedule if isinstance(self.optimizer, AdamW) else self.learning_rate
        return rate if callable(rate) else None

    def next_checkpoint(self, update: int) -> int:
        """Returns the first update from this one on at which training keeps a checkpoint."""
        # A checkpoint is judged by its point on the curve, so it waits for an evaluation.
        every = self.evaluation.every
        gap = math.ceil(self.baseline.checkpoint_every / every) * every
        return math.ceil(update / gap) * gap

    @property
    def compute_type(self) -> str:
        """The dtype of the built-in model's activations."""
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    @property
    def matmul_precision(self) -> str:
        """JAX's setting for products of float32 arrays."""
        return "float32" if self.precision == "float32" else "tensorfloat32"

    @functools.cached_property
    def batch_shapes(self) -> Batch:
        """One training batch, with a `jax.ShapeDtypeStruct` for each array."""
        task = self.task
        key = jax.eval_shape(lambda: keys.root("rows"))
        return jax.eval_shape(lambda key: task.draw(key, self.batch_size, task.knobs()), key)

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """The shapes of the model's arrays that are not parameters, by path."""
        return dict(jax.eval_shape(lambda: self.model.variables(keys.root("seed"))))

    @functools.cached_property
    def parts(self) -> Found:
        """The matrices that levers act on, by part."""
        model, params = self.model, self.shapes[0]
        shapes = shapes_by_path(params)
        if isinstance(model, Transformer):  # which needs no trace
            paths = [path for path in shapes if path.startswith("block") and len(shapes[path]) == 2]
            usage = Usage(dict.fromkeys(paths, Layout((0,), (1,))), inner=set(paths))
        elif isinstance(model, LossModel):
            usage = trace_usage(model.metrics, params, self.batch_shapes)
        else:
            row = jax.ShapeDtypeStruct((2, self.row_length), "int32")
            usage = trace_usage(lambda params, at: model.logits(params, at, at), params, row)
        return find_parts(shapes, usage, getattr(model, "parts", {}), has_tokens=self.has_rows)

    def evaluated(self, params: Params, optimizer: optax.OptState) -> Params:
        """Returns the weights that an evaluation scores."""
        with users_code("eval_params", "It is called as eval_params(opt_state, params)."):
            scored = self.eval_params(optimizer, params) if self.eval_params else params
        if shapes_by_path(scored) != shapes_by_path(params):
            raise UsageError(
                "eval_params(opt_state, params) must return a tree like the weights, with the same "
                "paths and shapes."
            )
        return scored

    @functools.cached_property
    def model_probe(self) -> list[float] | None:
        """Numbers that tell a user's model from another with the same shapes. None for ours.

        Computing them runs the model, and so raises `UsageError` if it is faulty.
        """
        if isinstance(self.model, Transformer):
            return None
        if isinstance(self.model, LossModel):
            task = self.task
            batch = devices.run_once(lambda: task.draw(keys.root("probe"), 16, task.knobs()))
            return probing.probe_loss(self.model, self.shapes[0], batch)
        return probing.probe(self.model, self.shapes[0], self.task.vocab_size, self.row_length)

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """What the optimizer does to each array of weights."""
        optimizer = self.optimizer
        if not isinstance(optimizer, AdamW):
            return optimizer_probe.probe(self.transform, self.shapes[0])
        adam = Adam(optimizer.learning_rate, optimizer.b1, optimizer.b2, optimizer.eps)
        sizes = np.minimum((CLOCKS + 1) / (optimizer.warmup or 1), 1)
        rule = LeafRule(adam, optimizer.weight_decay, sizes)
        trained = dict.fromkeys(shapes_by_path(self.shapes[0]), rule)
        return Behaviour(trained, busiest=int(CLOCKS[-1]))


@functools.lru_cache(maxsize=8)  # copies of an experiment share a transform, and so its probe
def _as_transform(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    given = optimizer.transform() if isinstance(optimizer, AdamW) else optimizer
    if isinstance(given, optax.MultiSteps):
        given = optax.GradientTransformationExtraArgs(given.init, given.update)
    transform = optax.with_extra_args_support(given)
    return transform if isinstance(optimizer, AdamW) else optimizer_state.with_raw_keys(transform)
