"""Stored files with varying arrays and coded frames.

`write_files` made the files in `stored/`, which are never written again.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.storage.items.layout import ARRAY, FieldPlace, Layout, parse_layout
from replay_core.storage.items.packed import NO_INT32, PackedItems
from tests.storage.support import as_lists, everything

STORED = Path(__file__).with_name("stored")
TOKENS = [[1, 2], [], [3, 4, 5]]
LINKS = [[[1], [2]], [[], []], [[3, 4], [5, 6]]]
SIGNATURE = {
    "tokens": rc.Field((None,), "int32"),
    "links": rc.Field((2, None), "int16"),
    "photo": rc.Field((24, 24, 3), "uint8"),
    "exact": rc.Field((24, 24, 3), "uint8"),
    "note": rc.Field((), str),
}
_rows, _columns = np.indices((24, 24))
IMAGES = np.array(
    [np.stack([(_rows * _columns + _rows**2) // 9 + 20 * (n + c) for c in range(3)], -1) for n in range(3)], np.uint8
)


def filled():
    client = rc.local([rc.Table("t", 9, signature=SIGNATURE), rc.Table("steps", 9)])
    data = {"tokens": TOKENS, "links": LINKS, "photo": IMAGES, "exact": IMAGES, "note": list("abc")}
    client.insert("t", data, compress={"photo": rc.Jpeg(), "exact": rc.Zstd()})
    with client.env_writer({"steps": rc.Steps()}, autoreset="disabled", compress={"obs": rc.Zstd()}) as writer:
        writer.reset(IMAGES[0])
        for step in (1, 2):
            writer.step(step, IMAGES[step], 0.0, step == 2, False)
    return client


def write_files(folder):
    with filled() as client:
        client.checkpoint(folder / "format-3")
        rc.export(client, "t", folder / "export-4.npz")
        rc.export(client, "steps", folder / "export-5.npz")


def assert_whole(client):
    data = everything(client, packed=True)
    assert (as_lists(data["tokens"]), as_lists(data["links"])) == (TOKENS, LINKS)
    np.testing.assert_array_equal(data["exact"], IMAGES)
    np.testing.assert_allclose(data["photo"], IMAGES, atol=6)
    steps = everything(client, "steps")
    np.testing.assert_array_equal([steps["obs"], steps["next_obs"]], [IMAGES[:2], IMAGES[1:]])


@pytest.mark.parametrize("is_new", [False, True])
def test_files_have_their_versions_and_open_whole(tmp_path, is_new):
    folder = tmp_path if is_new else STORED
    if is_new:
        write_files(folder)
    (checkpoint,) = (folder / "format-3").glob("*.ckpt")
    assert checkpoint.read_bytes()[12] == (6 if is_new else 3)
    with rc.open_checkpoint(checkpoint) as client:
        assert_whole(client)
    with rc.local([rc.Table("t", 9), rc.Table("steps", 9)]) as client:
        for table, version in (("t", 4), ("steps", 5)):
            with np.load(folder / f"export-{version}.npz") as file:
                assert json.loads(file["replay_core.json"])["version"] == (5 if is_new else version)
            rc.load(client, table, folder / f"export-{version}.npz")
        assert_whole(client)


def test_blobs_and_layouts_that_do_not_fit_their_arrays_are_refused():
    with filled() as client:
        (layout,) = client._backend._engine.tables["t"].contents.layouts.values()
    for index in range(4):
        for change in ({"size": 3}, {"offset": 9}, {"offset": 0}, {"codec": 6}, {"track": -1}):
            described = json.loads(layout.text)
            place = dataclasses.replace(layout.places[index + (index > 1)], **change)
            described["places"][index + (index > 1)] = dataclasses.astuple(place)
            with pytest.raises(rc.InvalidInputError):
                parse_layout(json.dumps(described))
    tokens = Layout(layout.signature.of_spec(SIGNATURE["tokens"]), [FieldPlace(0, ARRAY, 1, 4)], [1])
    data = np.frombuffer(bytes(6) + np.int32(1).tobytes(), np.uint8)
    with pytest.raises(rc.InvalidInputError, match="does not follow its layout"):
        PackedItems([tokens], NO_INT32, 1, np.array([6, 4], np.int32), data).open()
