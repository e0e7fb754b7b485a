"""Our model in idiomatic PyTorch, with fused projections and PyTorch's attention kernel.

It computes logits only where they are scored. With `savings` it also has our two: the last layer
only where it is scored, and the first layer's projections once for each token.
Shapes: B rows, L tokens a row, Q scored slots a row, D width, H heads, K size of a head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.work import Work

Batch = Sequence[Sequence[Tensor]]  # the fields of each `Block`


def _linear(work: Work, *names: str) -> nn.Linear:
    kernel = np.hstack([work.weights[f"{name}/kernel"] for name in names])
    layer = nn.Linear(*kernel.shape, bias=False)
    layer.weight = nn.Parameter(torch.tensor(kernel.T.copy()))
    return layer


def _rotate(t_BxLxHxK: Tensor, turn: Tensor) -> Tensor:
    a, b = t_BxLxHxK.chunk(2, -1)
    cos, sin = turn.unsqueeze(-2)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _pick(x_BxLxD: Tensor, at_BxQ: Tensor) -> Tensor:
    return x_BxLxD.gather(1, at_BxQ[..., None].expand(-1, -1, x_BxLxD.shape[-1]))


class Layer(nn.Module):
    def __init__(self, work: Work, name: str) -> None:
        super().__init__()
        width = work.settings["model.width"]
        self.heads = work.settings["model.heads"]
        self.norm = nn.RMSNorm(width, 1e-6)
        self.output = _linear(work, f"{name}/output")
        self.query_norm = nn.RMSNorm(width // self.heads, 1e-6)
        self.key_norm = nn.RMSNorm(width // self.heads, 1e-6)
        self.qkv = _linear(work, *(f"{name}/{part}" for part in ("query", "key", "value")))
        self.has_mlp = bool(work.settings["model.mlp_ratio"])
        if self.has_mlp:
            self.mlp_norm = nn.RMSNorm(width, 1e-6)
            self.down = _linear(work, f"{name}/mlp_down")
            self.gate_and_up = _linear(work, f"{name}/mlp_gate", f"{name}/mlp_up")

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values, with heads as the last axis but one."""
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        return self.query_norm(q.float()), self.key_norm(k.float()), v

    def forward(
        self,
        x: Tensor,
        turn_2xLxK: Tensor,
        qkv: Sequence[Tensor] = (),
        at_BxQ: Tensor | None = None,
    ) -> Tensor:
        """Runs the layer, on ready projections if given `qkv`, and only at `at_BxQ` if given."""
        if at_BxQ is None:
            q, k, v = qkv or self.project(x)
            q = _rotate(q, turn_2xLxK)
            visible = None
        else:
            width = x.shape[-1]
            by_head = (self.heads, -1)
            both = functional.linear(self.norm(x), self.qkv.weight[width:])
            k, v = both.unflatten(-1, (2, *by_head)).unbind(-3)
            k = self.key_norm(k.float())
            x = _pick(x, at_BxQ)
            q = functional.linear(self.norm(x), self.qkv.weight[:width]).unflatten(-1, by_head)
            q = _rotate(self.query_norm(q.float()), turn_2xLxK[:, at_BxQ])
            visible = torch.arange(k.shape[1], device=x.device) <= at_BxQ[:, None, :, None]
        q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, _rotate(k, turn_2xLxK), v))
        read = functional.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
        x = x + self.output(read.transpose(1, 2).flatten(2))
        if self.has_mlp:
            gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
            x = x + self.down(functional.silu(gate) * up)
        return x


class Network(nn.Module):
    def __init__(self, work: Work, savings: bool) -> None:
        super().__init__()
        self.saves_first = savings and work.has_small_vocabulary
        self.saves_last = savings and work.has_few_scored
        settings = work.settings
        embedding = torch.tensor(work.weights["embed/embedding"])
        self.embed = nn.Embedding.from_pretrained(embedding, freeze=False)
        self.layers = nn.ModuleList(
            Layer(work, f"block_{n}") for n in range(settings["model.layers"])
        )
        self.norm = nn.RMSNorm(embedding.shape[1], 1e-6)
        if settings["model.tied_embeddings"]:
            self.unembed = nn.Linear(*embedding.T.shape, bias=False)
            self.unembed.weight = self.embed.weight
        else:
            self.unembed = _linear(work, "unembed")
        longest = max(block.tokens.shape[1] for block in (*work.batches[0], *work.evaluation))
        powers = torch.arange(0, 1, 2 * settings["model.heads"] / settings["model.width"])
        angles = torch.arange(longest)[:, None] * settings["model.rotary_base"] ** -powers
        self.register_buffer("turn", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss and the accuracy."""
        loss = right = count = self.turn.new_zeros(())
        for tokens_BxL, at_BxQ, target_BxQ, weight_BxQ in batch:
            x = self.embed(tokens_BxL)
            turn = self.turn[:, : tokens_BxL.shape[1]]
            qkv = []
            if self.saves_first:
                for table in self.layers[0].project(self.embed.weight):
                    rows = functional.embedding(tokens_BxL, table.flatten(1))
                    qkv.append(rows.unflatten(-1, table.shape[1:]))
            for layer in self.layers[:-1]:
                x = layer(x, turn, qkv)
                qkv = []
            if self.saves_last:
                scored = self.layers[-1](x, turn, at_BxQ=at_BxQ)
            else:
                scored = _pick(self.layers[-1](x, turn, qkv), at_BxQ)
            logits = self.unembed(self.norm(scored)).flatten(0, 1)
            target = target_BxQ.flatten()
            weight = weight_BxQ.flatten()
            loss = (
                loss + (functional.cross_entropy(logits, target, reduction="none") * weight).sum()
            )
            count = count + weight.sum()
            if not torch.is_grad_enabled():
                right = right + ((logits.argmax(1) == target) * weight).sum()
        return loss / count, right / count
