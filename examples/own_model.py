"""Your own Flax model, with dropout, and your own optimizer, with a schedule.

python -m launch.train --experiment=examples/own_model.py --cap=1500 --out=runs/own
python -m launch.diagnose runs/own --experiment=examples/own_model.py
"""

import flax.linen as nn
import optax

import plateau_jax as pj


class Net(nn.Module):
    vocab: int
    width: int = 32

    @nn.compact
    def __call__(self, tokens, train):
        positions = self.param("positions", nn.initializers.normal(0.1), (64, self.width))
        x = nn.Embed(self.vocab, self.width)(tokens) + positions[: tokens.shape[1]]
        for _ in range(2):
            # `attention_fn` is the one line that unlocks the reads and the attention levers.
            attention = nn.MultiHeadDotProductAttention(2, attention_fn=pj.tapped_attention)
            read = attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dropout(0.05, deterministic=not train)(read)
        return nn.Dense(self.vocab)(nn.LayerNorm()(x))


def experiment():
    task, schedule = pj.preset("mqar").task, optax.linear_schedule(0, 1e-3, 200)
    return pj.Experiment(
        task=task,
        model=pj.Model.from_linen(Net(task.vocab_size)),
        optimizer=optax.adamw(schedule, weight_decay=0.01),
        batch_size=32,
        learning_rate=schedule,  # so that an arm such as muon follows it
    ).override({"evaluation.every": 125, "baseline.branch_at": 1000, "test.cap": 4000})
