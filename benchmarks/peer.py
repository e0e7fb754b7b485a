"""Runs the peer: the same training in PyTorch, as fast as it goes there.

It has fused AdamW and our precision. On a GPU each update, optimizer and all, is one CUDA graph.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peer_model import Batch, Network
from benchmarks.work import Block, Style, Work

_Update = Callable[[Batch], None]


class Peer:
    """Trains some branches in one process: one after another, or as a `vmap` ensemble."""

    def __init__(self, work: Work, branches: int, threads: int, device: str, style: Style) -> None:
        _configure(threads, work.settings["precision"])
        self._device = torch.device(device)
        self._ensemble = style.ensemble
        self._is_bfloat16 = work.settings["precision"] == "bfloat16"
        networks = [Network(work, style.savings).to(device) for _ in range(branches)]
        if style.ensemble:
            stacked = torch.func.stack_module_state(networks)[0]
            each = torch.func.vmap(lambda p, b: torch.func.functional_call(networks[0], p, (b,)))
            runs = [(lambda batch: each(stacked, batch), stacked.values())]
        else:
            runs = [(network, network.parameters()) for network in networks]
        self._copies = branches if style.ensemble else None
        self._batches = itertools.cycle([[*map(self._place, batch)] for batch in work.batches])
        self._evaluation = [[self._place(chunk)] for chunk in _chunks(work)]
        self._forwards = []
        self._updates = []
        for network, parameters in runs:
            forward = torch.compile(network, dynamic=False) if style.compiled else network
            update: _Update = functools.partial(
                self._update, forward, _adamw(work, parameters, device)
            )
            self._forwards.append(forward)
            self._updates.append(
                _as_graph(update, next(self._batches)) if device == "cuda" else update
            )

    def train(self, updates: int) -> None:
        for update in self._updates:
            for batch in itertools.islice(self._batches, updates):
                update(batch)
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def evaluate(self) -> None:
        with self._kernels(), torch.no_grad():
            for forward in self._forwards:
                torch.stack([forward(chunk)[1] for chunk in self._evaluation]).sum().item()

    def device_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self._device.type == "cuda" else None

    def _update(self, forward: Callable[..., Any], optimizer: Any, batch: Batch) -> None:
        with self._kernels():
            loss = forward(batch)[0].sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        # The CPU's fused attention has no rule for vmap.
        is_plain = self._ensemble and self._device.type == "cpu"
        attention = sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext()
        # A graph cannot hold autocast's cache.
        autocast = torch.autocast(self._device.type, torch.bfloat16, self._is_bfloat16, False)
        with attention, autocast:
            yield

    def _place(self, block: Block) -> list[Tensor]:
        arrays = block if self._copies is None else (np.stack([a] * self._copies) for a in block)
        return [torch.tensor(array, device=self._device) for array in arrays]


def _as_graph(update: _Update, example: Batch) -> _Update:
    """Records an update on inputs of its own, which each replay first fills."""
    inputs = [[array.clone() for array in block] for block in example]
    side = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiling and the optimizer's set-up must precede the record
        for _ in range(3):
            update(inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        update(inputs)

    def replay(batch: Batch) -> None:
        torch._foreach_copy_([*itertools.chain(*inputs)], [*itertools.chain(*batch)])
        graph.replay()

    return replay


def _adamw(work: Work, parameters: Any, device: str) -> Any:
    rate = work.settings["optimizer.learning_rate"]
    decay = work.settings["optimizer.weight_decay"]
    is_graphed = device == "cuda"
    return torch.optim.AdamW(
        parameters, rate, weight_decay=decay, fused=True, capturable=is_graphed
    )


def _chunks(work: Work) -> list[Block]:
    """Cuts the evaluation rows into pieces of about a batch's tokens, as our engine does."""
    most = sum(block.tokens.size for block in work.batches[0])
    chunks = []
    for block in work.evaluation:
        rows, length = block.tokens.shape
        size = max(n for n in range(1, max(1, most // length) + 1) if rows % n == 0)
        for start in range(0, rows, size):
            chunks.append(Block(*(array[start : start + size] for array in block)))
    return chunks


def _configure(threads: int, precision: str) -> None:
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("highest" if precision == "float32" else "high")
    torch._dynamo.config.cache_size_limit = 64  # a graph for each length of row


def machine(threads: int, device: str, precision: str) -> dict[str, Any]:
    """Returns PyTorch's version, and its peak FLOP/s on a large matrix product."""
    _configure(threads, precision)
    size = 2048 if device == "cpu" else 8192
    best = np.inf
    matrix = torch.randn(
        size, size, device=device, dtype=torch.bfloat16 if precision == "bfloat16" else None
    )
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return {"torch": str(torch.__version__), "peak_flops": 2 * size**3 / best}
