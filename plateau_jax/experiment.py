"""An experiment: a task, a model, an optimizer and the method's settings."""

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

from plateau_jax import config, keys
from plateau_jax.analysis.rules import Baseline, Branching, Evaluation, PlateauRule
from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, users_code
from plateau_jax.models import probing
from plateau_jax.models.base import Matrices, Model, Params, Scores, attend, shapes_by_path
from plateau_jax.models.transformer import Transformer
from plateau_jax.optimizers import AdamW
from plateau_jax.optimizers import probe as optimizer_probe
from plateau_jax.optimizers.probe import CLOCKS, Adam, Behaviour, Treatment
from plateau_jax.store.run_folder import fingerprint
from plateau_jax.tasks.base import Batch, Task

_PARTS = ("task", "model", "optimizer")
_EXAMPLES = (
    "pj.Task.from_sampler(sample, vocab_size)",
    "pj.Transformer(), pj.Model.from_linen(module) or pj.Model.from_functions(init, apply)",
    "optax.adamw(1e-3)",
)


class File(NamedTuple):
    """The file that an experiment came from, as it was read."""

    path: pathlib.Path
    source: bytes
    levers: Mapping[str, Any]  # the classes that it defines, by name
    settings: Mapping[str, Any]  # its own, before any change


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment(Settings):
    """Everything that the branches of one run have in common.

    Attributes:
        optimizer: Any optax transform.
        learning_rate: The transform's rate or schedule, for the levers that bring their own
            optimizer. Their default doses and their schedules follow it. It does not change the
            transform.
        weight_decay: Likewise. Adam's is found without it.
        accumulate: Likewise: how many batches make one step, under `optax.MultiSteps`.
        precision: `tensorfloat32` lets a GPU round what goes into each product. `bfloat16` does
            that too, and keeps the built-in model's activations in that type. Its weights, the
            optimizer, the norms' sums, the softmax and the loss stay in float32.
        exact_replay: Off, a GPU may use kernels whose results vary from run to run.
        tile_width: How many branches share one `vmap`. None chooses by the hardware.
        preset: The preset that the experiment started from, as a label.
    """

    task: Task
    model: Model
    optimizer: AdamW | optax.GradientTransformation
    batch_size: int = setting(64, at_least=1, at_most=65_536)
    _: dataclasses.KW_ONLY
    learning_rate: float | Callable[..., Any] | None = setting(None, at_least=0)  # noqa: RUF009
    weight_decay: float | None = setting(None, at_least=0)
    accumulate: int = setting(1, at_least=1, added=True)
    evaluation: Evaluation = dataclasses.field(default_factory=Evaluation)
    baseline: Baseline = dataclasses.field(default_factory=Baseline)
    plateau: PlateauRule = dataclasses.field(default_factory=PlateauRule)
    test: Branching = dataclasses.field(default_factory=Branching)
    precision: Literal["float32", "tensorfloat32", "bfloat16"] = "float32"
    exact_replay: bool = True
    tile_width: int | None = setting(None, at_least=1, at_most=1024)
    preset: Literal["small", "paper"] | None = None

    def validate(self) -> None:
        kinds = Task, Model, AdamW | optax.GradientTransformation | optax.MultiSteps
        for part, kind, example in zip(_PARTS, kinds, _EXAMPLES, strict=True):
            if not isinstance(given := getattr(self, part), kind):
                raise UsageError(f"{part} must be one like {example}, not {type(given).__name__}.")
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

    def override(self, settings: Mapping[str, Any]) -> "Experiment":
        """A copy with other settings, as in `experiment.override({"model.width": 64})`."""
        changed = config.override(self, settings)
        return changed.from_file(self.file)

    @functools.cached_property
    def file(self) -> File | None:
        """No field, so that an experiment with a part replaced does not claim to be the file's."""
        return None

    def from_file(self, file: File | None) -> "Experiment":
        marked = copy.copy(self)
        vars(marked)["file"] = file
        return marked

    def describe(self) -> dict[str, Any]:
        """Every setting by its dotted path, the kind of each part, and hashes of a user's."""
        kinds = {part: type(getattr(self, part)).__name__ for part in _PARTS}
        own = {f"task.{name}": value for name, value in self.task.identity().items()}
        if not isinstance(self.model, Transformer):
            own["model.shapes"] = fingerprint(shapes_by_path(self.shapes[0]))
        return config.flatten(self) | kinds | {"task": self.task.name} | own

    def identity(self) -> dict[str, Any]:
        """What a job records of `describe()`. A new setting leaves an old folder its own job."""
        idle = config.idle_additions(self)
        return {path: value for path, value in self.describe().items() if path not in idle}

    @functools.cached_property
    def batch_shapes(self) -> Batch:
        task, key = self.task, jax.eval_shape(lambda: keys.root("rows"))
        return jax.eval_shape(lambda key: task.draw(key, self.batch_size, task.knobs()), key)

    @property
    def compute_type(self) -> str:
        """The type of the built-in model's activations."""
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    @property
    def matmul_precision(self) -> str:
        """JAX's setting for products of float32 arrays."""
        return "float32" if self.precision == "float32" else "tensorfloat32"

    @property
    def row_length(self) -> int:
        """The tokens of the longest row."""
        return max(rows.tokens.shape[1] for rows in self.batch_shapes)

    @functools.cached_property
    def model_probe(self) -> list[float] | None:
        """What tells a user's model from another of its shapes. Asking also checks it."""
        if isinstance(self.model, Transformer):
            return None
        return probing.probe(self.model, self.shapes[0], self.task.vocab_size, self.row_length)

    @functools.cached_property
    def transform(self) -> optax.GradientTransformationExtraArgs:
        """The optimizer as an optax transform, which may be told the loss as `value`."""
        return _as_transform(self.optimizer)

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """What the optimizer does to each array of weights."""
        if not isinstance(adamw := self.optimizer, AdamW):
            return optimizer_probe.probe(self.transform, self.shapes[0])
        adam = Adam(adamw.learning_rate, adamw.b1, adamw.b2, adamw.eps)
        each = Treatment(adam, adamw.weight_decay, np.ones(len(CLOCKS)))
        trained = dict.fromkeys(shapes_by_path(self.shapes[0]), each)
        return Behaviour(trained)

    @property
    def stated_rate(self) -> float | Callable[..., Any] | None:
        """The optimizer's rate or schedule, if the experiment says."""
        holder = self.optimizer if isinstance(self.optimizer, AdamW) else self
        return holder.learning_rate

    def with_parts(self, **parts: Any) -> "Experiment":
        """The same experiment, from the same file, with parts that a checkpoint has filled in."""
        return dataclasses.replace(self, **parts).from_file(self.file)

    def next_checkpoint(self, update: int) -> int:
        """The first update from this one on at which training keeps a checkpoint."""
        # A checkpoint is judged by its point on the curve, so it waits for an evaluation.
        every = self.evaluation.every
        gap = math.ceil(self.baseline.checkpoint_every / every) * every
        return math.ceil(update / gap) * gap

    def init(self, key: jax.Array) -> tuple[Params, optax.OptState]:
        """Fresh weights and their optimizer state."""
        is_ours = isinstance(self.model, Transformer)  # its weights fit any length
        model = self.model if is_ours else self.model.for_rows(self.row_length)
        with users_code("The model's init"):
            params = model.init(key, self.task.vocab_size, self.task.output_size)
        with users_code("The optimizer's init"):
            return params, self.transform.init(params)

    @functools.cached_property
    def shapes(self) -> tuple[Params, optax.OptState]:
        """What `init` returns, as shapes."""
        return jax.eval_shape(lambda: self.init(keys.root("seed")))

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """The shapes of the model's arrays that are not parameters, by path."""
        return dict(jax.eval_shape(lambda: self.model.variables(keys.root("seed"))))

    @functools.cached_property
    def hidden_matrices(self) -> Matrices:
        """The weights that Muon takes, and that movement is measured on."""
        return self.model.hidden_matrices(
            self.shapes[0], self.task.vocab_size, self.task.output_size
        )

    @property
    def hidden_weights(self) -> int:
        """How many numbers the hidden matrices hold."""
        return sum(map(math.prod, self.hidden_matrices.values()))

    @functools.cached_property
    def tapped_layers(self) -> list[int]:
        """The layers that pass their attention scores through the tap that the model is given."""
        tapped = []

        def tap(scores: Scores) -> jax.Array:
            tapped.append(scores.layer)
            return attend(scores)

        row = jax.ShapeDtypeStruct((1, self.row_length), "int32")
        jax.eval_shape(
            lambda params, at: self.model.logits(params, at, at, tap), self.shapes[0], row
        )
        return tapped


@functools.lru_cache(maxsize=8)  # so that copies of an experiment share what was found about it
def _as_transform(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    given = optimizer.transform() if isinstance(optimizer, AdamW) else optimizer
    if isinstance(given, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(given.init, given.update)
    return optax.with_extra_args_support(given)
