"""A plain PyTorch loop that gets stuck, is diagnosed by the reads, and tests Muon. It needs no JAX.

python examples/pytorch_loop.py [SCALE]

SCALE multiplies every length, so 0.1 makes a smoke test.
"""

import copy
import sys

import pandas as pd
import torch
from recall import PAIRS, Net, draw, evaluate, loss_of

import plateau_jax as pj
from plateau_jax import pytorch

SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
EVERY, BRANCH_AT, CAP, RETENTION = (round(SCALE * n) for n in (100, 1000, 4000, 300))
HELD_OUT = draw(512, torch.Generator().manual_seed(0))


def evaluate_with_reads(net):
    reads = pytorch.reads(net, *HELD_OUT)
    best = reads[["previous_token", "preference", "forced_lead"]].max()
    return {**evaluate(net), **best}


torch.manual_seed(0)
torch.set_num_threads(1)  # at this size, more only wait for each other
net, generator = Net(), torch.Generator().manual_seed(1)
adamw = torch.optim.AdamW(net.parameters(), 1e-3)
baseline = []
for update in range(BRANCH_AT + 1):
    if update % EVERY == 0:
        baseline.append({"update": update, **evaluate_with_reads(net)})
    adamw.zero_grad()
    loss_of(net, draw(64, generator)[0]).backward()
    adamw.step()
print(pj.diagnose(pd.DataFrame(baseline), copy_level=1 / PAIRS))
stuck = net, adamw


def run(branch):
    net, adamw = copy.deepcopy(stuck)
    generator = torch.Generator().manual_seed(branch.data_seed)
    # Muon takes the hidden matrices: no embedding, norm, bias or output layer.
    hidden = [weights for weights in net.layers.parameters() if weights.ndim == 2]
    muon = torch.optim.Muon(hidden, 3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    muon_steps = 0
    for _ in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(net), dose={"muon_steps": muon_steps})
            muon_steps = 0
        adamw.zero_grad()
        loss_of(net, draw(64, generator)[0]).backward()
        # AdamW always steps, so that its moments are up to date when Muon goes off.
        before = [weights.detach().clone() for weights in hidden]
        adamw.step()
        if branch.is_on("muon"):
            for weights, old in zip(hidden, before, strict=True):
                weights.data.copy_(old)
            muon.step()
            muon_steps += 1


limits = {"every": EVERY, "cap": CAP, "retention": RETENTION}
print(pj.branch_loop(run, ["muon"], copy_level=1 / PAIRS, **limits))
