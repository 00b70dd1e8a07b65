"""Building an engine from a checkpoint. Nothing in the files is trusted, because kernels check no bounds."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replay_core.checkpoint.files import CHECKPOINT_NAME, CheckedReader, DamagedError, numbered
from replay_core.checkpoint.kinds import saved_class
from replay_core.checkpoint.segments import SegmentIndex, finish_store
from replay_core.checkpoint.tables import Entry, SavedTable
from replay_core.engine.engine import Engine
from replay_core.errors import CheckpointError, log, warn
from replay_core.limits import MIN_KEY, SHARD_SHIFT, check_float, check_int
from replay_core.protocol.calls import Variable, Written
from replay_core.spec.settings import make_table
from replay_core.spec.table import Table
from replay_core.storage.items.layout import Layout, parse_layout
from replay_core.storage.items.packed import NO_INT32, PackedItems


@dataclass
class RestoreResult:
    """An engine that was built from a checkpoint, and what the restore found."""

    engine: Engine
    segment_index: SegmentIndex
    path: Path
    time: float
    notes: list[str]  # what the new settings removed
    damaged: list[Path] = field(default_factory=list)  # newer checkpoints that were passed over


def restore(source: Path, tables: Sequence[Table] | None, disk_dir: Path | None = None) -> RestoreResult:
    """Build an engine from a checkpoint, or from the newest good one of a folder.

    It has these tables or, without any, those that were saved.
    """
    if not source.exists():
        raise CheckpointError(f"there is no checkpoint at {source}")
    faults: dict[Path, str] = {}
    newest_first = [source]
    if source.is_dir():
        newest_first = list(numbered(source, CHECKPOINT_NAME).values())
    for path in newest_first:
        try:
            with CheckedReader(path) as reader:
                restored = _restore(path, reader, tables, disk_dir)
        except DamagedError as error:
            faults[path] = str(error)
        except CheckpointError:
            raise
        except OSError as error:
            if error.errno != errno.EIO:  # the checkpoint may be good, so an older one must not take its place
                raise CheckpointError(f"cannot read the checkpoint {path}: {error}") from None
            faults[path] = str(error)
        else:
            restored.damaged = list(faults)
            if faults:
                warn(f"restored the older checkpoint {path}, because newer ones are damaged: {_listed(faults)}")
            for note in restored.notes:
                warn(f"restoring {path}: {note}. That checkpoint has the rest, and no save will remove it")
            log.info("restored %s", path)
            return restored
    if not faults:
        raise CheckpointError(f"the folder {source} holds no checkpoint")
    raise CheckpointError(f"no good checkpoint at {source}: {_listed(faults)}")


def _listed(faults: dict[Path, str]) -> str:
    return "; ".join(fault if path.name in fault else f"{path.name}: {fault}" for path, fault in faults.items())


def _restore(
    path: Path, reader: CheckedReader, configs: Sequence[Table] | None, disk_dir: Path | None
) -> RestoreResult:
    manifest = reader.manifest()
    engine = Engine(configs or [make_table(entry["settings"]) for entry in manifest["tables"]], disk_dir)
    engine.next_key = check_int("next_key", manifest["next_key"], MIN_KEY, 2**SHARD_SHIFT)
    engine.tables.writers_enrolled = check_int("writers_enrolled", manifest.get("writers_enrolled", 0), 0, 2**62)
    layouts = list(map(parse_layout, manifest["layouts"]))
    if list(map(engine.layouts.number, layouts)) != list(range(len(layouts))):
        raise ValueError("a layout comes twice")
    for receipt in manifest["receipts"]:
        session, serial, first_key, count = (check_int("a receipt", number, 0, 2**64 - 1) for number in receipt)
        engine.receipts[session] = serial, Written(first_key=first_key, inserted=count)
    # The slots come first, so that the memory for sorting them is free again when the blobs need it.
    saved = [_read_table(entry, reader, engine.next_key, layouts) for entry in manifest["tables"]]
    homes = reader.read(check_int("row_ids", manifest["row_ids"], 1, 2**31 - 1))
    for entry in manifest.get("variables", ()):
        engine.variables.publish(entry["name"], _read_variable(entry, reader), is_copy=True)
    reader.finish(manifest["body_crc32"])
    if len({each.config.name for each in saved}) != len(saved):
        raise ValueError("a table comes twice")
    pairs = [(each, engine.tables[each.config.name]) for each in saved if each.config.name in engine.tables]
    conflicts = [f"table {table.name!r}: {conflict}" for each, table in pairs for conflict in each.conflicts(table)]
    conflicts += [
        f"table {each.config.name!r} was saved with {each.size} items, but is not among the tables given"
        for each in saved
        if each.size and each.config.name not in engine.tables
    ]
    _refuse(path, conflicts)
    segment_index = SegmentIndex()
    segment_index.load(path.parent, manifest["segments"], homes, engine.store)
    conflicts = [f"table {table.name!r}: {conflict}" for each, table in pairs for conflict in each.attach(table)]
    finish_store(engine.store.state)
    _refuse(path, conflicts)
    notes = []
    for each, table in pairs:
        kept = each.apply_settings(table)
        if kept < each.size:
            notes.append(f"the new settings of table {table.name!r} keep {kept} of its {each.size} items")
    engine.tables.tidy()
    return RestoreResult(engine, segment_index, path, check_float("time", manifest["time"]), notes)


def _read_table(entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> SavedTable:
    holds_steps = "steps" in entry
    saved = saved_class(holds_steps, is_before_format_5=holds_steps and "row" not in entry["steps"])
    return saved(entry, reader, next_key, layouts)


def _read_variable(entry: Entry, reader: CheckedReader) -> Variable:
    lengths = reader.read(check_int("a variable's blobs", entry["blobs"]), np.int32)
    data = reader.read(check_int("a variable's size", entry["size"], 0))
    version = check_int("a variable's version", entry["version"])
    stamp = check_int("a variable's stamp", entry["stamp"], 1, 2**64 - 1)
    return Variable(version, stamp, PackedItems([parse_layout(entry["layout"])], NO_INT32, 1, lengths, data))


def _refuse(path: Path, conflicts: list[str]) -> None:
    if conflicts:
        raise CheckpointError(f"the checkpoint {path} conflicts with the tables' settings: {'; '.join(conflicts)}")
