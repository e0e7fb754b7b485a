"""Lets the reads run an unedited PyTorch model, by intercepting `scaled_dot_product_attention`.

Shapes: N questions, B rows, L tokens a row, V logits, Y layers, H heads.
"""

import itertools
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from plateau_jax.errors import UsageError, users_code

_FUSED_ATTENTION = F.scaled_dot_product_attention
_NO_ATTENTION = (
    "The model never calls torch.nn.functional.scaled_dot_product_attention, so its attention "
    "cannot be seen. Call that in place of your softmax. Load a Hugging Face model with "
    'attn_implementation="sdpa". One that supports only eager attention cannot be read.'
)
_ANY_LENGTH = "Rows are cut short, so the model must slice any positions or mask to their length."
_MASKED = -1e4  # models mask with anything from that to -inf


class TorchModel:
    """A module from tokens to logits: a tensor, the first of a tuple, or an object's `logits`."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
        self._module = module

    def ask(
        self, tokens_NxL: np.ndarray, at_N: np.ndarray, layer: int | None, allowed_NxL: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Each row is cut at its question, since a model such as nanoGPT scores only its last token.
        logits, attention = [], []
        for at in np.unique(at_N):
            rows, unseen = at_N == at, tokens_NxL.shape[1] - at - 1
            recorder = _Recorder(slice(-1, None), layer, allowed_NxL[rows, : at + 1])
            output: Any = self._run(tokens_NxL[rows, : at + 1], recorder)
            output = output[0] if isinstance(output, tuple | list) else output
            output = (
                output.get("logits")
                if isinstance(output, dict)
                else getattr(output, "logits", output)
            )
            if not (
                torch.is_tensor(output) and output.ndim in (2, 3) and len(output) == rows.sum()
            ):
                raise UsageError(
                    "The model must return logits of shape (rows, length, vocabulary), or those of "
                    "its last position. Load a Hugging Face model with AutoModelForCausalLM."
                )
            logits.append((output[:, -1] if output.ndim == 3 else output).float().cpu())
            if logits[-1].min() >= 0 and ((logits[-1].sum(1) - 1).abs() < 0.01).all():
                raise UsageError(
                    "The model gives probabilities. Drop its last softmax, to give logits."
                )
            attention.append(F.pad(torch.stack(recorder.weights, 1)[..., 0, :], (0, unseen)))
        as_asked = np.argsort(np.argsort(at_N, kind="stable"))
        return torch.cat(logits).numpy()[as_asked], torch.cat(attention).numpy()[as_asked]

    def attention(self, tokens_BxL: np.ndarray) -> np.ndarray:
        recorder = _Recorder(slice(None))
        self._run(tokens_BxL, recorder)
        return np.asarray(torch.stack(recorder.weights, 1).numpy())

    def _run(self, tokens_BxL: np.ndarray, recorder: "_Recorder") -> Any:
        module = self._module
        modes = {part: part.training for part in module.modules()}
        device = next(itertools.chain(module.parameters(), [torch.empty(0)])).device
        tokens = torch.tensor(tokens_BxL, dtype=torch.long, device=device)
        on_rows = f"The model, on rows of {tokens.shape[1]} tokens up to {tokens_BxL.max()},"
        try:
            with (
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                users_code(on_rows, _ANY_LENGTH),
            ):
                module.eval()
                with recorder:
                    output = module(tokens)
        finally:
            module.train(modes[module])  # which a layer may override, as LoRA's does
            for part, is_training in modes.items():
                part.training = is_training
        if not recorder.weights:
            raise UsageError(_NO_ATTENTION)
        if len({weights.shape for weights in recorder.weights}) > 1 or len(
            recorder.weights[0]
        ) != len(tokens):
            shapes = ", ".join(dict.fromkeys(str(tuple(each.shape)) for each in recorder.weights))
            raise UsageError(
                "Each layer must attend once, on all rows, with the same number of heads. For "
                f"{len(tokens)} rows, the attention has the shapes {shapes}."
            )
        return output


class _Recorder(torch.overrides.TorchFunctionMode):
    """Computes each attention in the open, and keeps the weights of these queries.

    In `layer`, the last query attends to its allowed positions alone.
    """

    def __init__(self, queries: slice, layer: int | None = None, allowed_BxL: Any = None) -> None:
        super().__init__()
        self.weights: list[Any] = []  # for each layer, BxHxQxL
        self._queries, self._layer, self._allowed = queries, layer, allowed_BxL

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is _FUSED_ATTENTION:
            return self._attend(*args, **kwargs)
        if function is F.multi_head_attention_forward:  # a mode cannot see the calls inside it
            with mock.patch.object(F, "scaled_dot_product_attention", self._attend):
                output, _ = function(*args, **kwargs | {"need_weights": False})
            return output, function(*args, **kwargs)[1] if kwargs.get("need_weights") else None
        return function(*args, **kwargs)

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)
            )
        with torch.autocast(query.device.type, enabled=False):
            scores = query.float() @ key.float().mT
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if scores.shape[-1] != scores.shape[-2]:
            raise UsageError(
                "The model attends to a cache or to another sequence. Pass a decoder alone."
            )
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        if attn_mask is not None:
            is_bool = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -torch.inf) if is_bool else scores + attn_mask
        if is_causal:
            scores = scores.masked_fill(is_later, -torch.inf)
        is_masked = scores <= _MASKED
        # A query that is masked everywhere, as on padding, attends to nothing.
        weights = scores.softmax(-1).masked_fill(is_masked.all(-1, keepdim=True), 0)
        if not is_masked[..., is_later].all() and not scores.isnan().any():
            raise UsageError(
                "The model is not causal: its attention reaches later tokens, and so the answers. "
                "Pass is_causal=True to its attention, or read a decoder."
            )
        by_head = weights.view(len(weights), -1, *weights.shape[-2:])
        if len(self.weights) == self._layer:
            allowed = torch.as_tensor(self._allowed, device=scores.device)[:, None]
            last = scores.masked_fill(is_masked, 0).reshape(by_head.shape)[:, :, -1]
            by_head[:, :, -1] = last.masked_fill(~allowed, -torch.inf).softmax(-1)
        self.weights.append(by_head[:, :, self._queries].cpu().clone())
        return weights.to(value.dtype) @ value
