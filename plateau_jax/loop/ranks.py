"""Under `torchrun`, all ranks run each branch together. Rank 0 decides and writes."""

import datetime
import itertools
import json
import os
from collections.abc import Callable
from typing import Any

from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import Branch, Enough
from plateau_jax.loop.plan import Plan
from plateau_jax.verdict.curves import BranchId, Record
from plateau_jax.verdict.legs import Leg

_CALLS = itertools.count()  # every rank makes the same calls of `branch_loop`, in the same order


class Ranks:
    """The channel from rank 0 to the others. In a single process it does nothing."""

    def __init__(self) -> None:
        self._store: Any = None
        self._messages = itertools.count()
        self.is_first = True
        if {"RANK", "MASTER_ADDR"} <= os.environ.keys() and int(os.getenv("WORLD_SIZE", "1")) > 1:
            from torch import distributed

            # The launcher's store is used, since the user's code owns the process group.
            patience = datetime.timedelta(days=20)
            store, rank, _ = next(distributed.rendezvous("env://", timeout=patience))
            restarts = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = distributed.PrefixStore(f"plateau_jax/{restarts}/{next(_CALLS)}", store)
            self.is_first = rank == 0

    def send(self, kind: str, content: Any = None) -> None:
        if self._store:
            self._store.set(str(next(self._messages)), json.dumps([kind, content]))

    def follow(self, run: Callable[[Branch], Any], plan: Plan) -> None:
        """Runs what rank 0 runs, for as long as it does. This rank's own reports are ignored."""

        def receive() -> tuple[str, Any]:
            kind, content = json.loads(self._store.get(str(next(self._messages))))
            if kind == "error":
                raise UsageError(f"Rank 0 has stopped: {content}")
            if kind == "enough":
                raise Enough
            return kind, content

        def take(_: Record) -> Leg | None:
            _kind, leg = receive()
            return None if leg is None else Leg(*leg)

        while (message := receive())[0] == "run":
            name, off_at = message[1]
            try:
                run(Branch(BranchId(*name), plan, take, off_at=off_at))
            except Enough:
                continue
