"""A checkpoint that stays open for as long as a test likes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from replay_core.checkpoint import segments

WAIT = 60


class HeldSave:
    """Runs `save` on a thread, and stops it just before it calls `owner.name`. As a context, it finishes on exit."""

    def __init__(self, save, owner=segments.Ledger, name="save"):
        has_arrived = threading.Event()
        self._may_go_on = threading.Event()
        original = getattr(owner, name)

        def stop_once(*arguments, **options):
            if not has_arrived.is_set():
                has_arrived.set()
                self._may_go_on.wait()
            return original(*arguments, **options)

        self._pool = ThreadPoolExecutor(1)
        with mock.patch.object(owner, name, stop_once):
            self._saved = self._pool.submit(save)
            self._saved.add_done_callback(lambda _: has_arrived.set())
            assert has_arrived.wait(WAIT)
        assert not self._saved.done(), self._saved.result()

    def finish(self):
        """Returns what `save` does."""
        self._may_go_on.set()
        self._pool.shutdown(wait=False)
        return self._saved.result(WAIT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()
