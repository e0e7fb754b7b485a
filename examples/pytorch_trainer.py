"""A small GPT-2 under Hugging Face's `Trainer` is slow to learn its sums, and tests a fix.

python examples/pytorch_trainer.py [SCALE]

SCALE multiplies every length, so 0.02 makes a smoke test.
"""

import sys

import torch
import transformers

import plateau_jax as pj
from plateau_jax.huggingface import BranchCallback

MODULUS = 67
SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
EVERY, BRANCH_AT, CAP, RETENTION = (round(SCALE * n) for n in (100, 200, 2000, 400))


def draw(rows, seed):
    """Two numbers and their sum. Only the sum is scored."""
    terms = torch.randint(MODULUS, (rows, 2), generator=torch.Generator().manual_seed(seed))
    total = terms.sum(1, keepdim=True) % MODULUS
    labels = torch.cat([torch.full_like(terms, -100), total], 1)
    return torch.utils.data.StackDataset(input_ids=torch.cat([terms, total], 1), labels=labels)


def score(outputs):
    return {"accuracy": (outputs.predictions[:, 1].argmax(1) == outputs.label_ids[:, 2]).mean()}


def make_trainer(max_steps):
    transformers.set_seed(0)
    sizes = {"vocab_size": MODULUS, "n_positions": 3, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
    )
    args = transformers.TrainingArguments(
        "runs/gpt2",
        max_steps=max_steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=64,
        per_device_eval_batch_size=512,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    data = {"train_dataset": draw(200_000, seed=1), "eval_dataset": draw(512, seed=0)}
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, args, compute_metrics=score, **data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


torch.set_num_threads(1)  # at this size, more only wait for each other
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
make_trainer(max_steps=BRANCH_AT).train()  # which saves the stuck checkpoint


def run(branch):
    trainer = make_trainer(max_steps=BRANCH_AT + branch.most_updates)
    # The callback reports the learning rate that each step used, which is this arm's dose.
    trainer.add_callback(BranchCallback(branch, trainer, rate_factors={"triple_rate": 3}))
    trainer.train(resume_from_checkpoint=f"runs/gpt2/checkpoint-{BRANCH_AT}")


limits = {"every": EVERY, "cap": CAP, "retention": RETENTION}
print(pj.branch_loop(run, ["triple_rate"], copy_level=1 / MODULUS, **limits))
