"""The task and the model that the PyTorch examples share. Nothing here knows of plateau_jax."""

import torch
from torch import nn

KEYS, VALUES, PAIRS, WIDTH, HEADS = 48, 16, 6, 32, 2


def draw(rows, generator):
    """Returns pairs of a key and a value, then one pair again. Also gives each token's role."""
    keys, values = (
        torch.rand(rows, size, generator=generator).argsort(1)[:, :PAIRS] for size in (KEYS, VALUES)
    )
    asked = torch.randint(PAIRS, (rows, 1), generator=generator)
    pair = torch.cat([torch.arange(PAIRS).expand(rows, -1), asked], 1)
    tokens = torch.stack([keys.gather(1, pair), KEYS + values.gather(1, pair)], 2).flatten(1)
    referent = torch.stack([0 * pair, pair + 1], 2).flatten(1)  # on each value, its key's number
    return tokens, (torch.arange(2 * PAIRS + 2) > 2 * PAIRS).expand(rows, -1), referent


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(KEYS + VALUES, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * PAIRS + 1, WIDTH))
        self.layers = nn.Sequential(Attention(), Attention())
        self.unembed = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, KEYS + VALUES))

    def forward(self, tokens):
        return self.unembed(self.layers(self.embed(tokens) + self.positions[: tokens.shape[1]]))


def loss_of(net, tokens):
    return nn.functional.cross_entropy(net(tokens[:, :-1])[:, -1], tokens[:, -1])


@torch.no_grad()
def evaluate(net):
    tokens, _, _ = draw(1024, torch.Generator().manual_seed(0))
    is_right = net(tokens[:, :-1])[:, -1].argmax(1) == tokens[:, -1]
    return {"accuracy": is_right.float().mean().item(), "loss": loss_of(net, tokens).item()}
