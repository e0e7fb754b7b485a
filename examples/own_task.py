"""Your own task: a sampler, with roles and a knob.

python -m launch.check --experiment=examples/own_task.py
python -m launch.branch_test --experiment=examples/own_task.py --arm=knob:asked=3
"""

import jax
import jax.numpy as jnp
import optax

import plateau_jax as pj

NAMES, NUMBERS, ENTRIES, QUESTIONS = 48, 16, 6, 2
VOCAB = NAMES + NUMBERS


def sample(key, asked=ENTRIES):
    """A phone book of names and numbers. Then two of its first `asked` entries come again."""
    for_names, for_numbers, for_questions = jax.random.split(key, 3)
    names = jax.random.permutation(for_names, NAMES)[:ENTRIES]
    numbers = NAMES + jax.random.permutation(for_numbers, NUMBERS)[:ENTRIES]
    again = jax.random.randint(for_questions, (QUESTIONS,), 0, asked)
    entries = jnp.concatenate([jnp.arange(ENTRIES), again])
    tokens = jnp.stack([names[entries], numbers[entries]], axis=1).reshape(-1)
    # Optional: each number carries its entry, counted from 1. This unlocks the levels and reads.
    referent = jnp.stack([0 * entries, 1 + entries], axis=1).reshape(-1)
    return tokens, (referent > 0) & (jnp.arange(len(tokens)) >= 2 * ENTRIES), referent


def experiment():
    return pj.Experiment(
        task=pj.Task.from_sampler(sample, VOCAB, name="phone_book"),
        # From the default, smaller weights, many seeds stay stuck for longer than the cap.
        model=pj.Transformer(layers=2, width=32, heads=2, mlp_ratio=0, init_std=0.2),
        optimizer=optax.adam(1e-3),
        batch_size=32,
        learning_rate=1e-3,  # a transform hides its rate, and some default doses follow it
    ).override({"evaluation.every": 125, "baseline.branch_at": 1000, "test.cap": 4000})
