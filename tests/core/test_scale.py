"""Very large calls, and very many waiting ones."""

import numpy as np

import replay_core as rc
from tests.core.support import LONG, eventually, in_thread, numbers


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
    client = serve(rc.Table.queue("t", 200))
    samplers = [in_thread(client.sample, "t", 1) for _ in range(200)]
    other = serve.another(client)
    eventually(lambda: len(other.info("t").waiting) == 200)
    other.insert("t", numbers(200), timeout=LONG)
    assert sorted(sampler.result(LONG).data["x"][0] for sampler in samplers) == list(range(200))
