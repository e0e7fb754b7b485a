"""Numbered Orbax checkpoints, each with a checksum. The only module that imports Orbax."""

import contextlib
import hashlib
import json
import logging
import pathlib
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from plateau_jax.errors import Damaged, UsageError
from plateau_jax.models.base import path_name
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import FORMAT, require_known_format

Arrays = dict[str, Any]  # nested dictionaries of NumPy arrays: readable with no model at hand


class Store:
    """A folder of checkpoints, numbered by update. It keeps the `latest` few, or all."""

    def __init__(self, folder: pathlib.Path, latest: int | None = None) -> None:
        self.folder = folder.absolute()
        self._latest = latest

    def updates(self) -> list[int]:
        """The checkpoints that were written to the end. Orbax gives each its name last."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, update: int, tree: Any, info: dict[str, Any]) -> None:
        """Stores a tree of arrays and JSON `info`, unless this update is stored already."""
        if update in self.updates():
            return
        arrays, path = traverse_util.unflatten_dict(_by_path(tree), sep="/"), self._path(update)
        manifest = {"format": FORMAT, "sha256": checksum(arrays, info), "info": info}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), manifest=ocp.args.JsonSave(manifest)
        )
        self._drop_unfinished()
        try:
            with _libraries_quiet():
                _checkpointer().save(path, args=items)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the second
            self._drop_unfinished()
            cause = str(error).partition(" [")[0].strip()
            raise OSError(f"Could not write the checkpoint {path}: {cause}") from error
        for mark in path.rglob("commit_success.txt"):  # Orbax writes the whole path into each
            mark.write_bytes(b"")
        for old in self.updates()[: -self._latest] if self._latest else ():
            shutil.rmtree(self._path(old))

    def restore(self, update: int) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and the info, verified."""
        path = self._path(update)
        damaged = f"The checkpoint {path} is damaged: {{}}. Copy it again, or train a new run."
        items = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(), manifest=ocp.args.JsonRestore()
        )
        try:
            with _libraries_quiet():
                restored = _checkpointer().restore(path, args=items)
            arrays, manifest = restored["arrays"], dict(restored["manifest"])
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises a bare Exception for a truncated file
            raise Damaged(damaged.format("Orbax cannot read it")) from error
        require_known_format(manifest, path)
        if checksum(arrays, manifest.get("info")) != manifest.get("sha256"):
            raise Damaged(damaged.format("its checksum does not match"))
        return arrays, manifest["info"]

    def newest(self) -> tuple[Arrays, dict[str, Any]] | None:
        """The latest that is sound. Damaged ones are named, and set aside to be written again."""
        for update in reversed(self.updates()):
            try:
                return self.restore(update)
            except Damaged:
                aside = self._path(update).with_suffix(".damaged")
                say(f"Warning: the checkpoint {self._path(update)} is damaged, so it is skipped.")
                shutil.rmtree(aside, ignore_errors=True)
                self._path(update).rename(aside)
        return None

    def _path(self, update: int) -> pathlib.Path:
        return self.folder / str(update)

    def _drop_unfinished(self) -> None:
        for path in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _libraries_quiet() -> Iterator[None]:
    """Orbax's threads each print a traceback for the one error that it raises."""
    level, hook = logging.root.manager.disable, sys.unraisablehook

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    logging.disable(logging.ERROR)
    sys.unraisablehook = report
    try:
        yield
        sys.unraisablehook = hook  # after an error it stays, since some threads come later
    finally:
        logging.disable(level)


def _checkpointer() -> ocp.Checkpointer:
    # Not a manager, which reads every checkpoint's metadata, so that one's damage stops them all.
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def is_orbax(path: pathlib.Path) -> bool:
    """Whether it is one checkpoint, one step of a manager with its items, or a manager's folder."""
    return any(next(path.glob(f"{'*/' * depth}_METADATA"), None) for depth in range(3))


def read_foreign(path: pathlib.Path) -> dict[str, np.ndarray]:
    """The numbers in someone else's checkpoint by path, whatever devices they were saved from."""
    items = (
        {"": path}
        if (path / "_METADATA").exists()
        else {file.parent.name: file.parent for file in path.glob("*/_METADATA")}
    )
    reader, trees = ocp.PyTreeCheckpointer(), {}
    try:
        for name, item in items.items():
            kinds = reader.metadata(item.absolute()).item_metadata.tree
            as_numpy = jax.tree.map(
                lambda leaf: ocp.RestoreArgs(np.ndarray if hasattr(leaf, "shape") else None), kinds
            )
            trees[name] = reader.restore(item.absolute(), restore_args=as_numpy)
    except Exception as error:  # Orbax raises a bare Exception for a truncated file
        raise UsageError(f"Orbax cannot read the checkpoint {path}. Copy it again.") from error
    arrays = _by_path(next(iter(trees.values())) if len(trees) == 1 else trees)
    return {name: array for name, array in arrays.items() if array.dtype.kind not in "OSU"}


def checksum(tree: Any, info: dict[str, Any] | None = None) -> str:
    """SHA-256 over every array's path, type, shape and bytes, and over `info`."""
    digest = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
    for path, array in sorted(_by_path(tree).items()):
        digest.update(f"{path} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def fit(arrays: Arrays, template: Any) -> Any:
    """Puts stored arrays into the structure of `template`, whose shapes they must have."""
    stored = _by_path(arrays)

    def take(path: jax.tree_util.KeyPath, wanted: Any) -> np.ndarray:
        array = stored.get(path_name(path))
        if array is None or array.shape != wanted.shape:
            raise UsageError(
                f"The checkpoint does not fit this experiment: {path_name(path)} should have shape "
                f"{wanted.shape}, but {'is missing' if array is None else f'has {array.shape}'}. "
                "Use the model and optimizer that it was trained with."
            )
        return array

    return jax.tree.map_with_path(take, template)


def select(tree: Any, index: int | slice) -> Any:
    """One seed or branch of a stacked tree."""
    return jax.tree.map(lambda stacked: stacked[index], tree)


def _by_path(tree: Any) -> dict[str, np.ndarray]:
    return {path_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
