"""Runs a branch of `pj.branch_loop` in a `transformers.Trainer`. It needs the extra `trainer`."""

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import Branch


class BranchCallback(transformers.TrainerCallback):
    """Seeds a Trainer's data, evaluates it, applies a change of rate, and stops it.

    Args:
        branch: What your function was called with.
        trainer: A new Trainer, which the callback is then added to. It will save nothing.
        rate_factors: By arm, what the schedule's rate is multiplied by while that arm is on.
            For any other fix, add a callback that asks `branch.is_on` in `on_step_begin`.
        dose: For such a fix, a function that returns what was used since the last evaluation.
            The learning rate is reported for you.
        fresh_optimizer: Whether to accept a start with no optimizer state. Every branch, the
            control included, then begins with new moments and repeats the warm-up.
    """

    def __init__(
        self,
        branch: Branch,
        trainer: Any,
        rate_factors: Mapping[str, float] | None = None,
        dose: Callable[[], Mapping[str, Any]] | None = None,
        fresh_optimizer: bool = False,
    ) -> None:
        if any(isinstance(each, BranchCallback) for each in trainer.callback_handler.callbacks):
            raise UsageError("This Trainer has run another branch. Build a new one in each call.")
        trainer.remove_callback(transformers.EarlyStoppingCallback)  # a plateau would set it off
        self._branch = branch
        self._trainer = trainer
        self._rate_factors = rate_factors or {}
        self._dose = dose
        self._fresh_optimizer = fresh_optimizer
        self._scheduled_rates: list[Any] = []
        self._used_rate: float | None = None

        args = trainer.args = copy.copy(trainer.args)  # the baseline may share them
        # The Trainer handed its seed to Accelerate when it was built.
        args.data_seed = trainer.accelerator.dataloader_config.data_seed = branch.data_seed
        args.ignore_data_skip = True  # the batches that it would skip are of another order
        # Saving, or its limit alone, would overwrite or delete the baseline's checkpoints.
        args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
        args.save_total_limit = None
        args.load_best_model_at_end = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        is_fresh = not (trainer.optimizer.state or trainer.lr_scheduler.last_epoch)
        if is_fresh and not self._fresh_optimizer:
            raise UsageError(
                "The Trainer starts with no optimizer state, so the control would not be your "
                "stuck run. Pass resume_from_checkpoint to trainer.train, with a checkpoint that "
                "was saved without save_only_model. Or accept a new optimizer and warm-up in "
                "every branch, with BranchCallback(..., fresh_optimizer=True)."
            )
        # This sampler ignores data_seed, and draws from a generator that resuming restores.
        sampler = trainer.callback_handler.train_dataloader.batch_sampler
        while hasattr(sampler, "sampler") or hasattr(sampler, "batch_sampler"):
            sampler = sampler.sampler if hasattr(sampler, "sampler") else sampler.batch_sampler
        if isinstance(sampler, transformers.trainer_pt_utils.LengthGroupedSampler):
            sampler.generator = torch.Generator().manual_seed(self._branch.data_seed)
        needed = state.global_step + self._branch.most_updates
        if state.max_steps < needed:  # raising it here would change the schedule unseen
            raise UsageError(
                f"The Trainer stops at step {state.max_steps:,}, and a branch may need {needed:,}. "
                "Raise max_steps, which also stretches a schedule that decays, or lower `cap`."
            )
        self._take_turn(control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resuming and each step of the scheduler set the rate, so it changes for this step alone.
        groups = self._trainer.optimizer.param_groups
        self._scheduled_rates = [group["lr"] for group in groups]
        for arm, factor in self._rate_factors.items():
            if self._branch.is_on(arm):
                for group in groups:
                    group["lr"] = group["lr"] * factor
        self._used_rate = max(float(group["lr"]) for group in groups)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        groups = self._trainer.optimizer.param_groups
        for group, rate in zip(groups, self._scheduled_rates, strict=True):
            group["lr"] = rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._take_turn(control)

    def _take_turn(self, control: Any) -> None:
        next(self._branch)
        if self._branch.wants_evaluation:
            planned = dict(vars(control))  # evaluating cancels the Trainer's own log and evaluation
            metrics = self._trainer.evaluate()
            vars(control).update(planned)
            single = {k: v for k, v in metrics.items() if isinstance(v, numbers.Real)}
            values = {name.removeprefix("eval_"): value for name, value in single.items()}
            dose = self._dose and self._dose()
            self._branch.report(values, learning_rate=self._used_rate, dose=dose)
        if self._branch.is_finished:
            control.should_training_stop = True
