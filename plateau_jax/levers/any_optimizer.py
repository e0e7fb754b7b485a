"""The lever that puts any optax optimizer in the place of the experiment's."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError, unknown, users_code
from plateau_jax.experiments.experiment import OPTIMIZER_CONTRACT, Experiment
from plateau_jax.levers import following
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.optimizers import OptimizerLever
from plateau_jax.levers.weights import movement, part_names, put, take
from plateau_jax.models.base import Params, path_name
from plateau_jax.optimizers import state as optimizer_state


@functools.cache
def _rules() -> dict[str, Callable[..., Any]]:
    """Returns the optimizers of optax by name: its functions that begin with a learning rate."""
    rules = {}
    for name, rule in (vars(optax.contrib) | vars(optax)).items():
        is_function = inspect.isfunction(rule) and not name.startswith(("_", "scale_"))
        if is_function and next(iter(inspect.signature(rule).parameters), "") == "learning_rate":
            rules[name] = rule
    return dict(sorted(rules.items()))


class _State(NamedTuple):
    inner: Any
    rate: jax.Array  # that the optimizer was last given
    clock: jax.Array  # of that update


def peak_rate_given(seen: Observation) -> jax.Array:
    """Returns the rate that an arm's optimizer got in this update, over the schedule's share."""
    states = [state for state in seen.lever_states.values() if isinstance(state, _State)]
    rate = sum((jnp.where(s.clock == seen.clock, s.rate, 0) for s in states), jnp.zeros(()))
    return rate / following.rate_share(seen)  # NaN, so no reading, at a share of 0


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Optimizer(OptimizerLever):
    """Trains all weights with a fresh `rule`: any optimizer of `optax` or `optax.contrib`.

    Other keys are its arguments, as in `optax:rule=adamw,b2=0.95`. It keeps the experiment's
    schedule, clipping and frozen weights, and its weight decay unless you give `weight_decay`.

    Attributes:
        rule: The optimizer's name. Or a function from the learning rate to any transform, which is
            used as it is, with no weight decay added.
        lr: The peak learning rate. By default, the experiment's.
        arguments: The other arguments of an optimizer that is given by name, as a dictionary.
        label: What results call a function. By default, its name.

    Examples:
        >>> import optax
        >>> import plateau_jax as pj
        >>> lion = pj.levers.Optimizer(lambda learning_rate: optax.lion(learning_rate), lr=3e-4)
    """

    name = "optax"
    examples = ("rule=lion,lr=1e-4/3e-4", "rule=adamw,b2=0.95")
    measures = (movement, peak_rate_given)
    usual_rate_factor = 1

    rule: Any = dataclasses.field(default=None, kw_only=False, metadata={"static": True})
    lr: float | None = setting(None, above=0)
    arguments: Any = setting((), static=True)
    label: str | None = None

    def __repr__(self) -> str:  # with no function's address, since a job's identity holds this
        return f"Optimizer({', '.join(f'{key}={value!r}' for key, value in self.doses.items())})"

    @classmethod
    def from_doses(cls, doses: Mapping[str, Any]) -> Self:
        arguments = dict(doses)
        rule, lr = arguments.pop("rule", None), arguments.pop("lr", None)
        return cls(rule, lr=lr, arguments=tuple(sorted(arguments.items())))

    @property
    def doses(self) -> dict[str, Any]:
        rule = self.label or getattr(self.rule, "__name__", self.rule)
        return {"rule": rule, "lr": self.lr, **dict(self.arguments)}

    @property
    def part(self) -> str:
        return "all"

    def validate(self) -> None:
        if self.rule is None or callable(self.rule):
            return
        if not isinstance(self.rule, str):
            raise UsageError(
                "rule takes a name, or a function of the learning rate, as in "
                "Optimizer(lambda learning_rate: optax.lion(learning_rate), lr=3e-4)."
            )
        object.__setattr__(self, "arguments", tuple(dict(self.arguments).items()))  # to be hashed
        if self.rule not in _rules():
            raise unknown("optimizer", str(self.rule), _rules())
        known = ["lr", *_takes(self.rule)[1:]]
        for name, _ in self.arguments:
            if name not in known:
                raise unknown(f"argument of {self.rule},", name, known)

    def resolve(self, experiment: Experiment) -> Self:
        if self.rule is None:
            raise UsageError("name the optimizer, as in optax:rule=lion,lr=3e-4.")
        resolved = super().resolve(experiment)
        params = experiment.shapes[0]
        with users_code(f"The optimizer {self.doses['rule']}", OPTIMIZER_CONTRACT):
            state = jax.eval_shape(self._at(1.0, experiment).init, params)
            jax.eval_shape(
                lambda p, s, rate: self._at(rate, experiment).update(p, s, p, value=1.0),
                params,
                state,
                1.0,
            )
        if optimizer_state.find(state, optimizer_state.is_schedule_free):
            raise UsageError(
                "a schedule-free optimizer is scored by other weights than those that it trains, "
                "which an arm cannot be. Make it the experiment's optimizer, with eval_params=."
            )
        return resolved

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        return self.doses | ({"is_function": True} if callable(self.rule) else {})

    def init(self, params: Params, experiment: Experiment) -> Any:
        return _State(self._at(self.lr, experiment).init(params), jnp.zeros(()), jnp.int32(-1))

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        experiment = now.experiment
        rate = cast(float, self.lr) * following.rate_share(seen)
        trained = take(following.gradients_as_taken(seen), experiment, "all")
        # It gets the whole tree, which a mask of its own may expect.
        gradients = put(optax.tree.zeros_like(updates), experiment, "all", trained)
        proposed, inner = self._at(rate, experiment).update(
            gradients, now.state.inner, seen.params, value=seen.metrics["loss"]
        )
        steps = take(proposed, experiment, "all")
        for path, weights in take(seen.params, experiment, "all").items():
            if self._adds_decay:
                steps[path] -= rate * following.decay_of(experiment, path) * weights
            steps[path] = jnp.where(rate > 0, steps[path], 0).astype(weights.dtype)
        inner = optax.tree.where(following.takes_step(seen), inner, now.state.inner)
        return put(updates, experiment, "all", steps), _State(inner, rate, now.clock)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [
            evidence.near(peak_rate_given, cast(float, self.lr), 0.01),
            evidence.require(movement, "above 0", mean(movement, evidence.treated) > 0),
        ]

    @property
    def _adds_decay(self) -> bool:
        """Whether we add the experiment's weight decay, since the named optimizer has none."""
        return not callable(self.rule) and not any("weight_decay" in k for k in _takes(self.rule))

    def _at(self, rate: Any, experiment: Experiment) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer at this learning rate, which may be traced."""
        rule, arguments = self.rule, dict(self.arguments)
        if not callable(rule):
            arguments = _with_decay(rule, arguments, experiment)
            rule = _rules()[rule]
        transform = optax.with_extra_args_support(rule(rate, **arguments))
        return optimizer_state.with_raw_keys(transform)


def _takes(rule: str) -> list[str]:
    return list(inspect.signature(_rules()[rule]).parameters)


def _with_decay(rule: str, arguments: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """Gives the optimizer the experiment's weight decay, on the same weights, unless it has one."""
    decay, mask = (
        next((name for name in names if name in _takes(rule)), None)
        for names in (("weight_decay", "weight_decay_rate"), ("weight_decay_mask", "mask"))
    )
    if decay is None or decay in arguments:
        return arguments
    decays = {path: following.decay_of(experiment, path) for path in part_names(experiment, "all")}
    most = max(decays.values())
    if any(0 < each < 0.99 * most or (most and not each and not mask) for each in decays.values()):
        raise UsageError(
            f"the experiment decays some weights more than others, which {rule} cannot. Give the "
            f"arm its own {decay}=."
        )
    if min(decays.values()) < 0.99 * most:
        is_decayed = jax.tree.map_with_path(
            lambda path, _: bool(decays.get(path_name(path))), experiment.shapes[0]
        )
        return arguments | {decay: most, str(mask): lambda _: is_decayed}
    return arguments | {decay: most}
