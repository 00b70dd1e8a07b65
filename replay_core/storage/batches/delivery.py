"""Copying what a draw or a fetch has found out of the store: as arrays, or packed for another process."""

from replay_core.storage.batches import reading
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.storage.items.packed import ItemView, PackedItems
from replay_core.storage.steps.step_columns import LocatedSteps, PackedColumns

Found = ItemView | LocatedSteps


def read(found: Found) -> list[ColumnBlock]:
    return reading.read(found) if isinstance(found, ItemView) else found.read()


def read_unpadded(found: Found) -> list[ColumnBlock]:
    """`read`, for a batch that is to be packed."""
    return reading.read(found, True) if isinstance(found, ItemView) else found.read()


def pack(found: Found) -> PackedItems:
    return found.pack()


def unpack(received: PackedItems) -> list[ColumnBlock]:
    """Check what `pack` gave, and read it."""
    return received.read() if isinstance(received, PackedColumns) else reading.read(received.open())
