"""Tests a tripled learning rate from a stuck Lightning checkpoint, with a short callback.

python examples/pytorch_lightning_callback.py [SCALE]

SCALE multiplies every length, so 0.1 makes a smoke test.
"""

import sys

import lightning
import torch
from recall import PAIRS, Net, draw, evaluate, loss_of

import plateau_jax as pj

SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
EVERY, BRANCH_AT, CAP, RETENTION = (round(SCALE * n) for n in (100, 1000, 4000, 300))
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class Recall(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, tokens):
        return loss_of(self.net, tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield draw(64, generator)[0]


class Branching(lightning.Callback):
    """Takes a turn of the branch before each batch. It supposes one optimizer step a batch."""

    def __init__(self, branch):
        self.branch, self.used_rate = branch, None

    def on_train_batch_start(self, trainer, module, *_):
        next(self.branch)
        if self.branch.wants_evaluation:
            module.eval()
            self.branch.report(**evaluate(module.net), dose={"lr": self.used_rate})
            module.train()
        trainer.should_stop = self.branch.is_finished

    def on_train_start(self, trainer, _):
        # Resuming and schedulers set the rate too, so it is changed around each step alone.
        trainer.optimizers[0].register_step_pre_hook(self.change_rate)
        trainer.optimizers[0].register_step_post_hook(self.restore_rate)

    def change_rate(self, optimizer, *_):
        (group,) = optimizer.param_groups
        self.usual_rate = group["lr"]
        self.used_rate = group["lr"] = group["lr"] * (3 if self.branch.is_on("triple_rate") else 1)

    def restore_rate(self, optimizer, *_):
        optimizer.param_groups[0]["lr"] = self.usual_rate


def run(branch):
    steps = BRANCH_AT + branch.most_updates + 1
    trainer = lightning.Trainer(max_steps=steps, callbacks=[Branching(branch)], **QUIET)
    trainer.fit(Recall(), batches(branch.data_seed), ckpt_path="stuck.ckpt")


lightning.seed_everything(0)
torch.set_num_threads(1)  # at this size, more only wait for each other
baseline = lightning.Trainer(max_steps=BRANCH_AT, **QUIET)
baseline.fit(Recall(), batches(1))
baseline.save_checkpoint("stuck.ckpt")

limits = {"every": EVERY, "cap": CAP, "retention": RETENTION}
print(pj.branch_loop(run, ["triple_rate"], copy_level=1 / PAIRS, **limits))
