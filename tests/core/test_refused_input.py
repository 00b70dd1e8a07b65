"""Input that would be stored wrong, or is past a limit, is refused, and nothing is copied first."""

import tracemalloc

import numpy as np
import pytest

import replay_core as rc

ROW = np.arange(4.0)
HUGE = np.broadcast_to(np.int32(0), (2, 2**29))  # each row is past an item's limit, and takes no memory
HALF = HUGE[:, : 2**28]


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        [{"obs": ROW, "next_obs": ROW}] * 3,
        [{"obs": ROW, "reward": 1.0}] * 3,
        [{"obs": ROW}],
        [ROW] * 3,
        [(ROW, ROW)] * 3,
        {"obs": [ROW] * 3, "next_obs": [ROW] * 3},
        {"obs": [ROW] * 4, "reward": [1.0] * 4},
    ],
)
def test_a_list_of_items_is_not_taken_for_one_nest(data, flexible):
    with rc.local([rc.Table("t", 9, flexible=flexible)]) as client:
        with pytest.raises(rc.SignatureError, match=r"is a list of \d like entries.*use insert_items"):
            client.insert("t", data)
        assert client.info("t").signature is None


@pytest.mark.parametrize(
    ("data", "signature"),
    [
        ((ROW, ROW), None),
        ([ROW, np.zeros((4, 2))], None),
        ({"layers": [ROW, ROW], "reward": ROW}, None),
        ([ROW, ROW], [rc.Field((), float)] * 2),
    ],
)
def test_a_list_that_can_only_be_nesting_is_taken(data, signature):
    with rc.local([rc.Table("t", 9, signature=signature)]) as client:
        np.testing.assert_equal(client.get("t", client.insert("t", data)).data, data)


@pytest.mark.parametrize("shape", [(64, 64, 6), (2, 32, 48, 12), (84, 84, 48)])
def test_jpeg_refuses_frames_joined_on_the_last_axis(shape):
    frames = np.zeros(shape, np.uint8)
    compress = {"obs": rc.Jpeg()}
    with rc.local([rc.Table("t", 9)]) as client:
        writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled", compress=compress)
        writer.reset(frames)
        for call in (
            lambda: client.insert("t", {"obs": frames[None]}, compress=compress),
            lambda: client.trajectory_writer(1, compress=compress).append({"obs": frames}),
            lambda: writer.step(0, frames, 0.0, False, False),
        ):
            with pytest.raises(rc.SignatureError, match="joined on the last axis"):
                call()
        assert len(client.insert("t", {"obs": frames[None, ..., None]}, compress=compress)) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda client, keys: client.update("t", keys, {"x": HUGE}),
        lambda client, keys: client.update(
            "t", keys, {"x": ROW[:2]}, view=rc.Sequences(2), mask=np.broadcast_to(True, (2, 2**30))
        ),
        lambda client, keys: client.insert("new", {"x": HUGE}),
        lambda client, keys: client.insert("new", range(10**30)),
        lambda client, keys: client.insert_items("new", [HUGE[0]]),
        lambda client, keys: client.insert_items("t", [{"x": HUGE[0]}]),
        lambda client, keys: client.insert("ragged", {"x": HUGE, "y": HUGE[:, :1]}),
        lambda client, keys: client.insert("ragged", {"x": HALF, "y": HALF}),
        lambda client, keys: client.insert("ragged", {"x": rc.Ragged(HUGE[0], np.array([0, 2**29])), "y": [[1]]}),
        lambda client, keys: client.insert_items("ragged", [{"x": [1], "y": [1]}, {"x": HUGE[0], "y": [1]}]),
        lambda client, keys: client.delete("t", range(2**32, 2**32 + 2**25)),
        lambda client, keys: client.get("t", np.broadcast_to(np.uint32(1), (2**25, 2))),
        lambda client, keys: client.update_priorities("t", np.broadcast_to(keys[0], 2**25), 1.0),
        lambda client, keys: client.publish("weights", HUGE),
        lambda client, keys: client.trajectory_writer(1).append({"x": HUGE[0]}),
        lambda client, keys: rc.Window({"x": range(10**30)}),
        lambda client, keys: rc.Window({"x": np.array(3)}),
    ],
)
def test_input_past_a_limit_is_refused_before_it_is_copied(call):
    varying = rc.Field((None,), "int32")
    tables = [rc.Table("t", 9), rc.Table("new", 9), rc.Table("ragged", 9, signature={"x": varying, "y": varying})]
    with rc.local(tables) as client:
        keys = client.insert("t", {"x": np.zeros(2, np.int32)})
        client.trajectory_writer(1).close()  # so that its modules are loaded
        tracemalloc.start()
        try:
            with pytest.raises(rc.InvalidInputError):
                call(client, keys)
            assert tracemalloc.get_traced_memory()[1] < 2**26
        finally:
            tracemalloc.stop()
