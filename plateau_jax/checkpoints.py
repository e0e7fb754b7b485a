"""Numbered Orbax checkpoints, each with a checksum. The only module that imports Orbax."""

import hashlib
import json
import pathlib
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from plateau_jax.errors import UsageError
from plateau_jax.models.base import path_name
from plateau_jax.run_folder import FORMAT, require_known_format

Arrays = dict[str, Any]  # nested dictionaries of NumPy arrays: readable with no model at hand


class Store:
    """A folder of checkpoints, numbered by update. It keeps the `latest` few, or all."""

    def __init__(self, folder: pathlib.Path, latest: int | None = None) -> None:
        self.folder = folder.absolute()
        self._latest = latest

    def updates(self) -> list[int]:
        """The checkpoints that were written to the end."""
        return sorted(ocp.utils.checkpoint_steps(self.folder)) if self.folder.is_dir() else []

    def save(self, update: int, tree: Any, info: dict[str, Any]) -> None:
        """Stores a tree of arrays and JSON `info`, unless this update is stored already."""
        arrays = traverse_util.unflatten_dict(_by_path(tree), sep="/")
        manifest = {"format": FORMAT, "sha256": checksum(arrays, info), "info": info}
        keep = self._latest and ocp.checkpoint_managers.LatestN(self._latest)
        with self._manager(preservation_policy=keep, cleanup_tmp_directories=True) as manager:
            if update not in manager.all_steps():
                items = ocp.args.Composite(
                    arrays=ocp.args.StandardSave(arrays), manifest=ocp.args.JsonSave(manifest)
                )
                manager.save(update, args=items, force=True)

    def restore(self, update: int) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and the info, verified."""
        path = self.folder / str(update)
        damaged = f"The checkpoint {path} is damaged: {{}}. Copy it again, or remove it and rerun."
        items = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(), manifest=ocp.args.JsonRestore()
        )
        try:
            with self._manager(create=False) as manager:
                restored = manager.restore(update, args=items)
        except Exception as error:  # Orbax raises a bare Exception for a truncated file
            raise UsageError(damaged.format("Orbax cannot read it")) from error
        arrays, manifest = restored["arrays"], restored["manifest"]
        require_known_format(manifest, path)
        if checksum(arrays, manifest["info"]) != manifest["sha256"]:
            raise UsageError(damaged.format("its checksum does not match"))
        return arrays, manifest["info"]

    def _manager(self, **options: Any) -> ocp.CheckpointManager:
        settings = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
        return ocp.CheckpointManager(self.folder, options=settings)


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
