"""`heads`: scores the attention heads of Hugging Face models. It needs no JAX."""

import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any
from unittest import mock

from plateau_jax.api.results import Heads, publish
from plateau_jax.diagnosis.results import HeadScores, HeadsResult
from plateau_jax.errors import UsageError
from plateau_jax.report.calls import call_of
from plateau_jax.report.progress import say
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder

_UPDATE = re.compile(r"(?:checkpoint-|@step)(\d+)$")


def heads(models: Sequence[PathLike] | PathLike, *, out: PathLike | None = None) -> Heads:
    """Gives each head of Hugging Face decoders its previous-token and its induction score.

    It loads weights from safetensors files only, and runs no code that comes with a model.
    `plateau_jax.pytorch.head_scores` has the scores' definitions, and takes any PyTorch model.

    Args:
        models: Folders or hub names. A `Trainer`'s output folder stands for all its checkpoints,
            and `NAME@REVISION` for one revision on the hub.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.

    Returns:
        The scores, with figures by layer and head and over the checkpoints.

    Raises:
        UsageError: If no model can be scored. Otherwise such a model is named, and left out.
    """
    given = [os.fspath(m) for m in ([models] if isinstance(models, str | os.PathLike) else models)]
    if not given:
        raise UsageError(
            "Name a model's folder or its name on the hub, such as openai-community/gpt2."
        )
    job = {"kind": "heads"}
    title = given[0] if len(given) == 1 else f"{len(given)} models"
    name = f"heads-{pathlib.PurePath(given[0]).name}"
    places = [str(pathlib.Path(m).resolve()) if pathlib.Path(m).exists() else m for m in given]
    folder = RunFolder(default_folder(name, {"models": places}) if out is None else out)
    folder.check(job)
    scores, problems = {}, []
    for model in (checkpoint for each in given for checkpoint in _checkpoints_of(each)):
        say(f"Scoring {model}.")
        try:
            scores[model] = _score(model)
        except UsageError as error:  # a half-written checkpoint must not cost the others
            problems.append(f"{model}: {error}")
    if not scores:
        raise UsageError(problems[0])
    with folder.claim(job):
        folder.begin(provenance(call_of("heads", models=given)) | {"title": title, "job": job})
        folder.finish(HeadsResult(scores, problems), None, publish)
    return Heads(folder.path)


def _score(model: str) -> HeadScores:
    from plateau_jax import pytorch

    table = pytorch.head_scores(_load(model)).pivot(index="layer", columns="head")
    if table.isna().any(axis=None):
        raise UsageError("its attention is NaN, so its training has diverged.")
    update = _UPDATE.search(model.rstrip("/"))
    both = table["previous_token"].to_numpy(), table["induction"].to_numpy()
    return HeadScores.of(int(update[1]) if update else None, *both)


def _checkpoints_of(model: str) -> list[str]:
    """Returns a `Trainer`'s checkpoints in the order of their steps, or else the model alone."""
    found = {}
    for path in pathlib.Path(model).expanduser().glob("checkpoint-*"):
        if update := _UPDATE.search(path.name):
            found[int(update[1])] = str(path)
    return [found[update] for update in sorted(found)] or [model]


def _load(model: str) -> Any:
    import torch
    import transformers

    path = pathlib.Path(model).expanduser()
    name, _, revision = (str(path), "", "") if path.exists() else model.partition("@")
    if path.exists() and not any(path.glob("*.safetensors")):
        raise UsageError(
            "it has no .safetensors file. If it has .bin or .pt files, those are pickles, which "
            "can run "
            "code: load them yourself, and call plateau_jax.pytorch.head_scores(model)."
        )
    try:
        # Or for a model with no such file, transformers would ask the hub to convert it.
        with mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true"):
            loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                revision=revision or None,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="sdpa",
                output_loading_info=True,
                **({} if torch.cuda.is_available() else {"dtype": torch.float32}),
            )
    except Exception as error:  # each library under it has its own kinds
        cause = str(error).strip().partition("\n")[0][:300]
        raise UsageError(
            f"it could not be loaded as a decoder from safetensors, with no remote code: {cause} "
            "Check the name, or load it yourself and call plateau_jax.pytorch.head_scores(model)."
        ) from error
    if missing := sorted(key for key in info["missing_keys"] if "lm_head" not in key):
        raise UsageError(
            f"its files lack weights that its config names, such as {missing[0]}, and those would "
            "be random. Pass a whole decoder."
        )
    return loaded.to("cuda") if torch.cuda.is_available() else loaded
