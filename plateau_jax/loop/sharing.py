"""Lets several processes share one test, through locks on files in its run folder."""

import contextlib
import dataclasses
import hashlib
import uuid
from collections.abc import Iterator
from typing import Any

import filelock

from plateau_jax.loop.protocol import History, Protocol
from plateau_jax.report.progress import say
from plateau_jax.store.formats import to_json
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.verdict.curves import BranchId, join_curves


class SharedTest:
    """A protocol and the folder that keeps it. Change either only inside `locked`."""

    def __init__(self, protocol: Protocol, folder: RunFolder) -> None:
        self.protocol, self.folder = protocol, folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder, and brings the protocol up to date with what others have written."""
        folder, protocol = self.folder, self.protocol
        with folder.claim(protocol.plan.as_job(), wait=True):
            protocol.curves = {
                BranchId(curve.arm, curve.number, seed=curve.records[0].get("seed")): curve
                for curve in folder.curves(repair=True)
            }
            protocol.history = folder.parse(History, (folder.config() or {}).get("history", {}))
            yield

    def has_company(self) -> bool:
        """Says whether another process is at work here. A lock ends with its process."""
        for path in self.folder.locks.glob("process-*"):
            try:
                filelock.FileLock(path).acquire(timeout=0).lock.release()
            except filelock.Timeout:
                return True
        return False

    @contextlib.contextmanager
    def presence(self) -> Iterator[None]:
        """Marks this process as at work here."""
        path = self.folder.locks / f"process-{uuid.uuid4().hex}"
        try:
            with filelock.FileLock(path):
                yield
        finally:
            path.unlink(missing_ok=True)

    def lock_of(self, name: BranchId) -> filelock.BaseFileLock:
        """Returns the lock that a process holds while it runs this branch."""
        hashed = hashlib.sha256(f"{name.arm} {name.order}".encode()).hexdigest()[:16]
        return filelock.FileLock(self.folder.locks / f"branch-{hashed}")

    def record(self, **changes: Any) -> None:
        """Changes the history, and writes `config.json`."""
        protocol = self.protocol
        protocol.history = dataclasses.replace(protocol.history, **changes)
        config = provenance(None) | {"title": "your loop", "takeoff_kind": None}
        config |= {"job": protocol.plan.as_job(), "history": to_json(protocol.history)}
        self.folder.write_json("config.json", config)

    def write_curves(self) -> None:
        self.folder.write_records(join_curves(self.protocol.curves.values()))

    def set_aside(self, arms: list[str]) -> None:
        """Takes these arms' branches out of the test, so that they are run again."""
        protocol = self.protocol
        dropped = [name for name in protocol.curves if name.arm in arms]
        if not dropped:
            return
        say(f"The curves of {' and '.join(arms)} are now in set_aside/, and no longer count.")
        self.folder.set_curves_aside()
        for name in dropped:
            del protocol.curves[name]
        self.write_curves()
        self.record(reruns={})
