"""Very large calls, and very many waiting ones."""

import numpy as np
import pytest

import replay_core as rc
from tests.core.support import LONG, eventually, in_thread, numbers

pytestmark = pytest.mark.slow


def test_a_gigabyte_goes_in_and_comes_out_in_one_call_over_grpc():
    data = np.arange(2**28, dtype=np.uint32).reshape(256, -1)
    with rc.Server([rc.Table.queue("t", 256)]) as server, rc.connect(server.address, same_host=False) as client:
        keys = client.insert("t", data)
        assert client.info("t").bytes == 2**30
        batch = client.sample("t", 256)
        assert client.info("t").service_bytes == 0
    assert np.array_equal(batch.info.key, keys)
    assert all(map(np.array_equal, batch.data, data))


def test_one_insert_gets_past_200_waiting_samplers(serve):
    client, seen = serve(rc.Table("t", 1)), set()
    samplers = [in_thread(client.sample, "t", rows, timeout=5 * LONG) for rows in range(1, 201)]
    other = serve.another(client)

    def all_have_waited():
        seen.update(line.partition(" ")[0] for line in other.info("t", timeout=LONG).waiting)
        return len(seen) == 200

    eventually(all_have_waited, 4 * LONG, pause=0.2)
    other.insert("t", numbers(7, 8), timeout=LONG)
    assert [sampler.result(5 * LONG).data["x"].tolist() for sampler in samplers] == [[7] * n for n in range(1, 201)]
