"""What today's server does about the layouts that a released client lacks. `make compat` runs this in the release."""

import numpy as np

import replay_core as rc

ROWS = [[1, 2], [], [3, 4, 5], [6, 7]]
IMAGES = np.arange(4, dtype=np.uint8).repeat(8 * 8).reshape(4, 8, 8) * 50


def fill(address):
    """In the server's process, which is today's."""
    with rc.connect(address) as client:
        data = {"tokens": ROWS, "photo": IMAGES, "depth": IMAGES, "note": list("abcd")}
        client.insert("t", data, compress={"photo": rc.Jpeg(), "depth": rc.Zstd()})


def test_ragged_and_coded_items_come_plain(other, server_process):
    image = rc.Field((8, 8), "uint8")
    signature = {"tokens": rc.Field((None,), "int32"), "photo": image, "depth": image, "note": rc.Field((), str)}
    client = other.serve(rc.Table.queue("t", 10, signature=signature))
    server_process.call("tests.compat.older_client:fill", client.address)
    assert [item["tokens"].tolist() for item in client.get_items("t", client.keys("t")).data] == ROWS
    assert client.get("t", []).data["photo"].shape == (0, 8, 8)
    data = client.sample("t", 4).data
    assert data["tokens"].tolist() == [[1, 2, 0], [0, 0, 0], [3, 4, 5], [6, 7, 0]]
    assert data["note"].tolist() == list("abcd")
    np.testing.assert_array_equal(data["depth"], IMAGES)
    np.testing.assert_allclose(data["photo"], IMAGES, atol=1)
