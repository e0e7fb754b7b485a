"""Saves and restores numbered checkpoints, each with a checksum. Only this module imports Orbax."""

import contextlib
import hashlib
import json
import logging
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from plateau_jax.errors import Damaged, UsageError, spell_argument
from plateau_jax.keys import raw_keys
from plateau_jax.models.base import by_path, path_name
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import FORMAT, names_in, require_known_format

Arrays = dict[str, Any]  # nested dictionaries of NumPy arrays: readable with no model at hand


class Store:
    """A folder of checkpoints, numbered by update. It keeps the `latest` few, or all."""

    def __init__(self, folder: pathlib.Path, latest: int | None = None) -> None:
        self.folder = folder.absolute()
        self._latest = latest

    def updates(self) -> list[int]:
        """Lists the complete checkpoints. Orbax names a folder by its number only at the end."""
        return sorted(int(name) for name in names_in(self.folder) if name.isdecimal())

    def save(self, update: int, tree: Any, info: dict[str, Any]) -> None:
        """Stores a tree of arrays and JSON `info`, unless this update is stored already."""
        if update in self.updates():
            return
        path = self._path(update)
        arrays = traverse_util.unflatten_dict(_numpy_by_path(tree), sep="/")
        manifest = {"format": FORMAT, "sha256": checksum(arrays, info), "info": info}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), manifest=ocp.args.JsonSave(manifest)
        )
        self._drop_unfinished()
        try:
            with _libraries_quiet():
                _checkpointer().save(path, args=items)
            _read(path)  # Orbax passes over some errors, and commits a checkpoint with no arrays
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the second
            self._drop_unfinished()
            shutil.rmtree(path, ignore_errors=True)
            cause = str(error).partition(" [")[0].strip()
            raise OSError(f"Could not write the checkpoint {path}: {cause}") from error
        for mark in path.rglob("commit_success.txt"):  # Orbax writes the whole path into each
            mark.write_bytes(b"")
        if self._latest:
            for old in self.updates()[: -self._latest]:
                shutil.rmtree(self._path(old))

    def restore(self, update: int) -> tuple[Arrays, dict[str, Any]]:
        """Returns the arrays and the info. Raises `Damaged` if they are not what was saved."""
        path = self._path(update)
        try:
            arrays, manifest = _read(path)
        except Damaged:
            # Orbax reports a fault of the disk as it does damage. Our own reads tell them apart.
            with tempfile.TemporaryDirectory() as scratch:
                arrays, manifest = _read(shutil.copytree(path, pathlib.Path(scratch, "copy")), path)
        require_known_format(manifest, path)
        if checksum(arrays, manifest.get("info")) != manifest.get("sha256"):
            raise _damaged(path, "its checksum does not match")
        return arrays, manifest["info"]

    def newest(self) -> tuple[Arrays, dict[str, Any]] | None:
        """Restores the latest sound checkpoint, if any. It sets damaged ones aside, and warns."""
        found, damaged = None, []
        for update in reversed(self.updates()):
            try:
                found = self.restore(update)
                break
            except Damaged:
                damaged.append(self._path(update))
        for path in damaged:
            # Files may be missing only for now, as during a copy.
            if not (
                found
                or (
                    (path / "manifest" / "metadata").exists()
                    and (path / "arrays" / "_METADATA").exists()
                )
            ):
                raise UsageError(
                    f"The save {path} lacks some of its files, so the job cannot resume. Nothing "
                    "was "
                    f"changed. Put them back, or pass another {spell_argument('out')}."
                )
        for path in damaged:
            say(f"Warning: the checkpoint {path} is damaged, so it is skipped.")
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        return found

    def _path(self, update: int) -> pathlib.Path:
        return self.folder / str(update)

    def _drop_unfinished(self) -> None:
        for path in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)


def _read(
    path: pathlib.Path, original: pathlib.Path | None = None
) -> tuple[Arrays, dict[str, Any]]:
    items = ocp.args.Composite(arrays=ocp.args.StandardRestore(), manifest=ocp.args.JsonRestore())
    try:
        with _libraries_quiet():
            restored = _checkpointer().restore(path, args=items)
        return restored["arrays"], dict(restored["manifest"])
    except Exception as error:  # Orbax raises a bare Exception for a truncated file
        if isinstance(error, MemoryError | OSError) and not isinstance(error, FileNotFoundError):
            raise
        raise _damaged(original or path, "Orbax cannot read it") from error


def _damaged(path: pathlib.Path, cause: str) -> Damaged:
    return Damaged(f"The checkpoint {path} is damaged: {cause}. Copy it again, or train a new run.")


@contextlib.contextmanager
def _libraries_quiet() -> Iterator[None]:
    """Silences Orbax's threads, which each print a traceback for the one error that it raises."""
    level = logging.root.manager.disable
    hook = sys.unraisablehook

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
    """Returns whether the path is an Orbax checkpoint, a manager's step, or a manager's folder."""
    patterns = ("_METADATA", "*/_METADATA", "*/*/_METADATA")
    return any(next(path.glob(pattern), None) for pattern in patterns)


def read_foreign(path: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads the numeric arrays of anyone's Orbax checkpoint by path, whatever devices saved it."""
    if (path / "_METADATA").exists():
        items = {"": path}
    else:
        items = {file.parent.name: file.parent for file in path.glob("*/_METADATA")}

    def as_numpy(leaf: Any) -> ocp.RestoreArgs:
        return ocp.RestoreArgs(np.ndarray if hasattr(leaf, "shape") else None)

    reader = ocp.PyTreeCheckpointer()
    trees = {}
    try:
        for name, item in items.items():
            metadata = reader.metadata(item.absolute()).item_metadata.tree
            restore_args = jax.tree.map(as_numpy, metadata)
            trees[name] = reader.restore(item.absolute(), restore_args=restore_args)
    except Exception as error:  # Orbax raises a bare Exception for a truncated file
        raise UsageError(f"Orbax cannot read the checkpoint {path}. Copy it again.") from error
    tree = next(iter(trees.values())) if len(trees) == 1 else trees
    arrays = _numpy_by_path(tree)
    # The kinds O, S and U are objects and text.
    return {name: array for name, array in arrays.items() if array.dtype.kind not in "OSU"}


def checksum(tree: Any, info: dict[str, Any] | None = None) -> str:
    """Returns a SHA-256 over every array's path, type, shape and bytes, and over `info`."""
    digest = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
    for path, array in sorted(_numpy_by_path(tree).items()):
        digest.update(f"{path} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def fit(arrays: Arrays, template: Any) -> Any:
    """Puts stored arrays into the structure of `template`, whose shapes they must have."""
    stored = _numpy_by_path(arrays)

    def take(path: jax.tree_util.KeyPath, wanted: Any) -> np.ndarray:
        name = path_name(path)
        array = stored.get(name)
        if array is None or array.shape != wanted.shape:
            found = "is missing" if array is None else f"has {array.shape}"
            raise UsageError(
                f"The checkpoint does not fit this experiment: {name} should have shape "
                f"{wanted.shape}, but {found}. "
                "Use the model and optimizer that it was trained with."
            )
        return array

    return jax.tree.map_with_path(take, template)


def select(tree: Any, index: int | slice) -> Any:
    """Returns one seed or branch of a stacked tree, or a slice of them."""
    return jax.tree.map(lambda stacked: stacked[index], tree)


def _numpy_by_path(tree: Any) -> dict[str, np.ndarray]:
    return {path: np.asarray(leaf) for path, leaf in by_path(raw_keys(tree)).items()}
