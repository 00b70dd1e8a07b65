"""How far a dataset has been read. Stored pickles name these classes here."""

from typing import Any, NamedTuple


class Place(NamedTuple):
    """Where a dataset stands."""

    pass_number: int = 0
    batches: int = 0  # read in that pass
    loader_state: dict[str, Any] | None = None  # of a shuffled pass
    is_resuming: bool = False  # whether the next pass goes on from here


class Progress:
    """The place after the last batch that was read, and the number of the next pass.

    A batch counts when it is read, not when it is yielded: a trainer may hold one that it has not yet trained on.
    """

    def __init__(self) -> None:
        self.place = Place()
        self._next_pass_number = 0

    def peek_start(self, pass_length: int | None) -> Place:
        """Where the next pass begins. The place after a pass's last batch is the start of the next pass."""
        place = self.place
        if not place.is_resuming:
            return Place(self._next_pass_number)
        if not pass_length or place.batches < pass_length:
            return place
        if place.loader_state is not None:
            return Place(place.pass_number + 1)
        passes, batches = divmod(place.batches, pass_length)
        return Place(place.pass_number + passes, batches)

    def note_start(self, start: Place) -> None:
        self._next_pass_number = start.pass_number + 1
