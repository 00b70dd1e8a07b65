import contextlib
import dataclasses

import pytest

import replay_core as rc


class Shards:
    """Servers in this process. `client` sees them as one, and `parts` holds a plain client of each."""

    def __init__(self, stack, folder, tables, count, options):
        self._stack, self._folder, self._tables, self._options = stack, folder, tables, options
        self.servers = [self._start(shard) for shard in range(count)]
        self.addresses = [server.address for server in self.servers]
        self.parts = [stack.enter_context(rc.connect(address)) for address in self.addresses]
        self.client = self.connect()

    def _start(self, shard, port=0):
        tables = [dataclasses.replace(table, seed=shard) for table in self._tables]
        return self._stack.enter_context(rc.Server(tables, port=port, checkpoint_dir=self._folder / str(shard)))

    def connect(self, **options):
        return self._stack.enter_context(rc.connect(self.addresses, **{**self._options, **options}))

    def stop(self, shard):
        self.servers[shard].stop(checkpoint=True)

    def restart(self, shard):
        self.servers[shard] = self._start(shard, self.servers[shard].port)

    def sizes(self, table="t"):
        return [part.info(table).size for part in self.parts]


@pytest.fixture
def shards(tmp_path_factory):
    """Starts `count` servers that each have these tables."""
    with contextlib.ExitStack() as stack:
        yield lambda *tables, count=2, **options: Shards(stack, tmp_path_factory.mktemp("s"), tables, count, options)
