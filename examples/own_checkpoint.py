"""Your own training loop saves an Orbax checkpoint, and a test branches from it.

python examples/own_checkpoint.py [CAP]
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import own_task
from own_model import Net

import plateau_jax as pj

pj.setup()
schedule = optax.linear_schedule(0, 1e-3, 200)
net, optimizer = Net(own_task.VOCAB), optax.adam(schedule)


@jax.jit
def train_step(params, opt_state, key):
    tokens, is_answer, _ = jax.vmap(own_task.sample)(jax.random.split(key, 32))

    def loss(params):
        logits = net.apply({"params": params}, tokens, train=False)[:, :-1]
        each = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return each.mean(where=is_answer[:, 1:])

    updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


params = net.init(jax.random.key(0), jnp.zeros((1, 2), int), train=False)["params"]
opt_state, path = optimizer.init(params), pathlib.Path("my_checkpoint").absolute()
for step in range(1000):
    params, opt_state = train_step(params, opt_state, jax.random.key(step))
with ocp.StandardCheckpointer() as saver:
    saver.save(path, {"params": params, "opt_state": opt_state, "step": 1000}, force=True)

task = pj.Task.from_sampler(own_task.sample, own_task.VOCAB)
model = pj.Model.from_linen(net)
# Muon follows the schedule, which the optimizer hides.
experiment = pj.Experiment(task, model, optimizer, batch_size=32, learning_rate=schedule)
cap = int(sys.argv[1]) if sys.argv[1:] else 2000
# With the experiment in a file: python -m launch.branch_test --checkpoint=my_checkpoint ...
print(pj.branch_test(path, "muon:lr=3e-3", experiment=experiment, cap=cap, retention=cap // 4))
