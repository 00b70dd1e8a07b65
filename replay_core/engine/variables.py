"""Named values beside the tables, such as a learner's weights. Each is kept as it was sent, and never changed."""

import threading

from replay_core.errors import ClosedError, InvalidInputError
from replay_core.limits import MAX_VARIABLES, MAX_VERSION, check_variable_name
from replay_core.protocol.calls import NO_VARIABLE, Variable, VariableRequest


class Variables:
    """The newest version of each variable.

    They have a lock of their own, so no table waits for them.
    """

    def __init__(self) -> None:
        self.newest: dict[str, Variable] = {}
        # The highest version that a reader has had. After a restart it may be above the newest, and is not given again.
        self._seen: dict[str, int] = {}
        self._changed = threading.Condition()
        self._is_closed = False

    def publish(self, name: str, variable: Variable, is_copy: bool = False) -> int:
        """Store a variable. Returns its version: the next, and at least the one that it comes with.

        A copy from another shard keeps its version, and is dropped if a newer one is here.
        """
        packed = variable.packed
        if packed is None or packed.count != 1 or len(packed.layouts) != 1 or not 0 < variable.version <= MAX_VERSION:
            raise InvalidInputError(f"a variable is one item, with a version from 1 to {MAX_VERSION}")
        packed.open()
        with self._changed:
            self._changed.notify_all()
            return self._publish(check_variable_name(name), variable, is_copy)

    def _publish(self, name: str, variable: Variable, is_copy: bool) -> int:
        self._check_open()
        if name not in self.newest and len(self.newest) >= MAX_VARIABLES:
            raise InvalidInputError(f"one service holds at most {MAX_VARIABLES} variables")
        newest = self.newest.get(name, NO_VARIABLE)
        if newest.version and variable.stamp == newest.stamp:  # it was sent again, across a restart
            return newest.version
        version = variable.version
        if not is_copy:
            version = max(version, newest.version + 1, self._seen.get(name, 0) + 1)
        if newest.version < version <= MAX_VERSION:
            self.newest[name] = variable._replace(version=version)
        elif not is_copy:
            raise InvalidInputError(f"variable {name!r} has run out of versions")
        return version

    def latest(self, request: VariableRequest, seconds: float) -> Variable:
        """Block for up to `seconds` until there is a version after `newer_than`. Its data comes only if it is news."""
        name = check_variable_name(request.name)

        def is_over() -> bool:
            return self._is_closed or self.newest.get(name, NO_VARIABLE).version > request.newer_than

        with self._changed:
            self._note_seen(name, request.held_version)
            self._changed.wait_for(is_over, seconds)
        self._check_open()
        newest = self.newest.get(name, NO_VARIABLE)
        if request.is_news(newest) and not request.without_data:
            return newest
        return newest._replace(packed=None)

    def _note_seen(self, name: str, version: int) -> None:
        if version > self._seen.get(name, 0) and (name in self._seen or len(self._seen) < MAX_VARIABLES):
            self._seen[name] = version

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the replay service is closed")

    def close(self) -> None:
        """Refuse all further calls. `newest` then stays as it is, so a last checkpoint has all that was confirmed."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
