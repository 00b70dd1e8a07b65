"""How far a dataset has been read."""

from typing import Any, NamedTuple


class DatasetPlace(NamedTuple):
    """A place in a dataset's passes."""

    pass_number: int = 0
    batches: int = 0  # read in that pass
    loader_state: dict[str, Any] | None = None  # of a shuffled pass
    is_resuming: bool = False  # whether the next pass goes on from here


class DatasetProgress:
    """The place after the last batch that was read, and the number of the next pass.

    A batch counts when it is read, not when it is yielded: a trainer may hold one that it has not yet trained on.
    """

    def __init__(self) -> None:
        self.place = DatasetPlace()
        self._next_pass_number = 0

    def peek_start(self, pass_length: int | None) -> DatasetPlace:
        """Where the next pass begins. The place after a pass's last batch is the start of the next pass."""
        place = self.place
        if not place.is_resuming:
            return DatasetPlace(self._next_pass_number)
        if not pass_length or place.batches < pass_length:
            return place
        if place.loader_state is not None:
            return DatasetPlace(place.pass_number + 1)
        passes, batches = divmod(place.batches, pass_length)
        return DatasetPlace(place.pass_number + passes, batches)

    def note_start(self, start: DatasetPlace) -> None:
        self._next_pass_number = start.pass_number + 1


# As released pickles name them.
Place = DatasetPlace
Progress = DatasetProgress
