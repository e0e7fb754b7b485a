"""Reads the lookup circuit in an unedited PyTorch model. It needs PyTorch, and no JAX.

The model must call `scaled_dot_product_attention`, as nanoGPT, `nn.MultiheadAttention` and Hugging
Face's decoders do. It runs in evaluation mode with no gradient, and is left as it was.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, users_code
from plateau_jax.reads import heads, lookup
from plateau_jax.reads.quiz import Questions, Rows, find_questions
from plateau_jax.reads.torch_model import TorchModel

_SCORES = ("previous_token", "induction")
_LONG_ROWS = 100
_SHORT_ROWS = 24  # for a model that does not say how long its rows may be


@dataclasses.dataclass(frozen=True)
class _Counts(Settings):
    questions: int = setting(1, at_least=1)
    vocab_size: int = setting(2, at_least=2)
    length: int = setting(4, at_least=4)


def reads(
    model: Any, tokens: Any, is_answer: Any, referent: Any = None, *, questions: int = 512
) -> pd.DataFrame:
    """Measures the two halves of a lookup: the match, and the copy path.

    Args:
        model: A causal `torch.nn.Module` from tokens to logits.
        tokens: Integers of shape (rows, length), answers included. Use rows it was not trained on.
        is_answer: Bools of that shape, true on each token that must be looked up.
        referent: Integers of that shape. Each value shown, and each answer, carries the number of
            its key, counted from 1. Every other position carries 0.
        questions: The most answers to read. They are a fixed sample of those in the rows.

    Returns:
        A row for each `layer` and `head`. `previous_token` is the head's attention from a value to
        the token before it, and `induction` is as in `head_scores`, but on these rows. `match` is
        the log of its attention on the answer's source over that on any other position, and
        `preference` over that on the other values. `forced_lead` is how far the answer's logit
        leads the other values' when the whole layer is made to look at the source. `wrong_lead`,
        `keys_lead` and `scaled_lead` are its controls. `ordinary_lead` and `candidate_share` are
        the model's, with nothing forced.

    Raises:
        UsageError: If the rows give no roles, or the model is not causal or shows no attention.
    """
    readable, questions = TorchModel(model), _Counts(questions=questions).questions
    rows, found = _find_questions(tokens, is_answer, referent)
    chosen = np.random.default_rng(0).permutation(len(found.at))[:questions]
    chosen = chosen[np.argsort(found.at[chosen], kind="stable")]  # so a chunk has few lengths
    answers = lookup.answer(readable, Questions(*(array[chosen] for array in found)))
    # The last token is left out, as a model that was trained on tokens[:, :-1] cannot take it.
    sample = heads.Sample(*(array[:, :-1] for array in heads.task_rows(rows)))
    scores = dict(zip(_SCORES, heads.score_heads(readable, [sample]), strict=True))
    return _by_head(scores | lookup.average(answers, np.ones(len(chosen), bool))._asdict())


def head_scores(
    model: Any, *, vocab_size: int | None = None, length: int | None = None
) -> pd.DataFrame:
    """Scores each head on repeated random tokens, as in Olsson et al. (2022).

    Args:
        model: A causal `torch.nn.Module` that takes tokens.
        vocab_size: The tokens are drawn from so many. Default: that of `model.config`.
        length: The tokens in a row, both halves together. Default: 100, or the context length in
            `model.config` if that is less. With no such config, 24.

    Returns:
        A row for each `layer` and `head`. `previous_token` is its mean attention on the position
        before. `induction` is that on the token which followed the current one's first occurrence.

    Raises:
        UsageError: If the vocabulary is unknown, or the model is not causal or shows no attention.
    """
    readable = TorchModel(model)
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    vocab_size = vocab_size or getattr(config, "vocab_size", None)
    if vocab_size is None:
        raise UsageError("The model has no config.vocab_size. Pass vocab_size= to head_scores.")
    context = getattr(config, "max_position_embeddings", getattr(config, "block_size", _SHORT_ROWS))
    counts = _Counts(vocab_size=vocab_size, length=length or min(context, _LONG_ROWS))
    sample = heads.repeated_tokens(counts.vocab_size, counts.length)
    try:
        scores = heads.score_heads(readable, [sample])
    except UsageError as error:
        if error.__cause__ is None:
            raise
        raise UsageError(f"{error} Or pass a length= and a vocab_size= that it takes.") from error
    return _by_head(dict(zip(_SCORES, scores, strict=True)))


def _find_questions(tokens: Any, is_answer: Any, referent: Any) -> tuple[Rows, Questions]:
    how = "Give each value that is shown, and each answer, the number of its key, from 1."
    if referent is None:
        raise UsageError(f"The reads need each token's role, in the array `referent`. {how}")
    with users_code("Reading the rows as arrays", "Pad them to one length."):
        tokens, is_answer, referent = (
            np.asarray(array.cpu() if torch.is_tensor(array) else array, int)
            for array in (tokens, is_answer, referent)
        )
    if not (tokens.ndim == 2 and tokens.shape == is_answer.shape == referent.shape):
        raise UsageError(
            "tokens, is_answer and referent must have one shape, (rows, length), not "
            f"{tokens.shape}, {is_answer.shape} and {referent.shape}."
        )
    rows = Rows(tokens, tokens, is_answer.astype(bool), referent > 0, referent, {})
    found, _, _ = find_questions(rows, np.random.default_rng(0))
    if not len(found.at):
        raise UsageError(f"No answer comes after two different values with a referent. {how}")
    answers = found.tokens[np.arange(len(found.at)), found.at + 1, None]
    if not found.is_source.any(axis=1).all() or (found.is_source & (found.tokens != answers)).any():
        raise UsageError(
            "Each answer's referent must be on earlier copies of its token, and on no other token. "
            "is_answer marks "
            f"the token to be predicted, not the one that predicts it. {how}"
        )
    return rows, found


def _by_head(columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Takes arrays by layer and head, by layer alone, or of one number."""
    layer, head = np.indices(max((array.shape for array in columns.values()), key=len))
    spread = {name: np.broadcast_to(array.T, layer.T.shape).T for name, array in columns.items()}
    return pd.DataFrame(
        {n: a.ravel() for n, a in ({"layer": layer, "head": head} | spread).items()}
    )
