"""A plain PyTorch loop that gets stuck, is diagnosed by both reads, and tests a fix. No JAX runs.

python examples/pytorch_loop.py [SCALE]

SCALE multiplies every length, so 0.1 makes a smoke test.
"""

import copy
import sys

import pandas as pd
import torch
from torch import nn

import plateau_jax as pj

KEYS, VALUES, PAIRS, WIDTH, HEADS = 48, 16, 6, 32, 2
SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
EVERY, BRANCH_AT, CAP, RETENTION = (round(SCALE * n) for n in (100, 1000, 4000, 300))


def draw(rows, generator):
    """Pairs of distinct keys and values, then one key again. Also gives which pair that was."""
    keys, values = (
        torch.rand(rows, size, generator=generator).argsort(1)[:, :PAIRS] for size in (KEYS, VALUES)
    )
    asked = torch.randint(PAIRS, (rows, 1), generator=generator)
    pairs = torch.stack([keys, KEYS + values], 2).flatten(1)
    return torch.cat([pairs, keys.gather(1, asked)], 1), asked


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(KEYS + VALUES, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * PAIRS + 1, WIDTH))
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.norm, self.unembed = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, KEYS + VALUES)

    def forward(self, tokens, forced_layer=None, forced_onto=None):
        """The last position's logits, and its attention in each layer."""
        x, attention = self.embed(tokens) + self.positions, []
        for layer, (qkv, out) in enumerate(zip(self.qkv, self.out, strict=True)):
            q, k, v = qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            visible = torch.ones(len(x), 1, x.shape[1], x.shape[1], dtype=torch.bool).tril()
            if layer == forced_layer:
                visible[:, 0, -1] = torch.arange(x.shape[1]) == forced_onto
            weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1)
            attention.append(weights[:, :, -1])
            x = x + out((weights @ v).transpose(1, 2).flatten(2))
        return self.unembed(self.norm(x[:, -1])), attention


@torch.no_grad()
def evaluate(net):
    tokens, asked = draw(1024, torch.Generator().manual_seed(0))
    candidates, is_asked = tokens[:, 1::2], torch.arange(PAIRS) == asked
    answer, (logits, attention) = candidates[is_asked], net(tokens)

    def forced_lead(layer):
        shown = net(tokens, layer, 2 * asked + 1)[0].gather(1, candidates)
        return (shown[is_asked].mean() - shown[~is_asked].mean()).item()

    on_values = torch.cat(attention, 1)[:, :, 1::2].transpose(1, 2)  # rows x pairs x every head
    preference = (on_values[is_asked].mean(0) / on_values[~is_asked].mean(0)).log()
    return {
        "accuracy": (logits.argmax(1) == answer).float().mean().item(),
        "loss": nn.functional.cross_entropy(logits, answer).item(),
        "forced_lead": max(forced_lead(layer) for layer in range(2)),
        "preference": preference.max().item(),
    }


def train_step(net, optimizer, generator):
    tokens, asked = draw(64, generator)
    loss = nn.functional.cross_entropy(net(tokens)[0], tokens.gather(1, 2 * asked + 1)[:, 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


torch.manual_seed(0)
torch.set_num_threads(1)  # at this size, more only wait for each other
net, generator = Net(), torch.Generator().manual_seed(1)
optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
baseline = [{"update": 0, **evaluate(net)}]
for update in range(1, BRANCH_AT + 1):
    train_step(net, optimizer, generator)
    if update % EVERY == 0:
        baseline.append({"update": update, **evaluate(net)})
print(pj.diagnose(pd.DataFrame(baseline), copy_level=1 / PAIRS))
stuck = net, optimizer


def run(branch):
    net, optimizer = copy.deepcopy(stuck)
    generator = torch.Generator().manual_seed(branch.data_seed)
    for _ in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(net), dose={"lr": optimizer.param_groups[0]["lr"]})
        optimizer.param_groups[0]["lr"] = 3e-3 if branch.is_on("triple_rate") else 1e-3
        train_step(net, optimizer, generator)


limits = {"every": EVERY, "cap": CAP, "retention": RETENTION}
print(pj.branch_loop(run, ["triple_rate"], copy_level=1 / PAIRS, **limits))
