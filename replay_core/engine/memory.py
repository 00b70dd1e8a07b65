"""Warning, while there is still time, of a table that will not fit in memory or on its disk."""

import contextlib
import itertools
import math
import os
from pathlib import Path

from replay_core.engine.table import LiveTable
from replay_core.errors import warn

_FAIR_SAMPLE = 4096  # items; fewer say little about how well blobs are shared and frames compress
# By controller; version 2 of control groups names none. Past `memory.high`, a process all but stops.
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def memory_limit() -> float:
    """Bytes of RAM in this machine, or fewer if a container, a Slurm job or a systemd unit allows fewer."""
    limits: list[float] = [math.inf, *cgroup_limits()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limit for limit in limits if limit > 0)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The limits of this process's control group and of every group above it, since each of them binds.

    A container may be told its group's path on the host, yet have that group mounted as the top. The folders of the
    path are then missing, and the top has the limit.
    """
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        lines = []
    groups = {}
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        groups.update(dict.fromkeys(controllers.split(","), group))
    limits = []
    for controller, names in _LIMIT_FILES.items():
        mount = root / "sys/fs/cgroup" / controller
        own = Path(groups.get(controller, "").lstrip("/"))
        for folder, name in itertools.product((own, *own.parents), names):
            with contextlib.suppress(ValueError, OSError):  # no limit is written as "max"
                limits.append(int((mount / folder / name).read_text()))
    return limits


def check_signature(table: LiveTable) -> None:
    """Before any insert, warn if items of the declared signature will not fit."""
    if table.signature is not None and not table.state.size:
        _project(table, table.signature.nbytes, ", unless its items share steps or compress")


def check_growth(table: LiveTable) -> None:
    """Project the table's full size each time that it has doubled. Call it after an insert, without the lock."""
    size = table.state.size
    if size >= table.next_memory_check:
        nbytes = table.state.nbytes
        table.next_memory_check = 2 * size
        is_exact = not table.config.flexible and not table.contents.shares_data
        if is_exact or size >= _FAIR_SAMPLE or nbytes >= 2**28:
            _project(table, nbytes / size, "")


def _project(table: LiveTable, item_bytes: float, proviso: str) -> None:
    config = table.config
    items = min(config.max_size, (config.max_bytes or math.inf) / max(item_bytes, 1))
    disk = table.store.disk
    overhead = table.contents.overhead
    needs = [("in memory", "take", item_bytes + overhead, memory_limit())]
    if disk is not None:
        needs = [
            ("in memory", "have indexes of", overhead, memory_limit()),
            ("on the disk of disk_dir", "take", item_bytes, disk.free_bytes() + table.state.nbytes),
        ]
    for where, verb, each, limit in needs:
        if items * each > limit:
            table.next_memory_check = math.inf  # one warning is enough
            warn(
                f"table {table.name!r} will not fit {where}{proviso}: {items:,.0f} items of {item_bytes:,.0f} "
                f"bytes {verb} {items * each / 1e9:,.1f} GB, and there are {limit / 1e9:,.1f} GB. "
                "Lower max_size, or set max_bytes"
            )
