import copy
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import replay_core as rc
from replay_torch import ReplayDataset, _tensors
from tests.adapters.tables import BLOBS, TEXTS, Pair, every_kind, insert_ragged, numbered, prioritized, ragged_table

pytestmark = pytest.mark.filterwarnings("ignore:.*os.fork")


@pytest.fixture
def client():
    with rc.local([prioritized()]) as client:
        numbered(client, 10)
        yield client


def rows(batches):
    return [x for batch in batches for x in batch.data["x"].tolist()]


def test_fields_keep_their_dtype_and_nesting(serve_both):
    client = serve_both(rc.Table.queue("t", 3))
    keys = client.insert("t", every_kind())
    info, data = next(iter(DataLoader(ReplayDataset(client, "t", 3), batch_size=None)))
    assert info.key.dtype == torch.int64 and info.key.tolist() == keys.tolist()
    assert info.weight.dtype == torch.float32
    assert type(data["pair"]) is Pair and [each.dtype for each in data["pair"]] == [torch.uint8, torch.bool]
    assert [each.dtype for each in data["halves"]] == [torch.float16, torch.bfloat16]
    assert [each.tolist() for each in data["halves"]] == [[0, 0.5, 1]] * 2
    assert data["deep"]["nothing"] is None and data["deep"]["pixels"].flatten().tolist() == list(range(12))
    assert data["text"].tolist() == TEXTS and data["blob"].tolist() == BLOBS


def test_items_of_different_lengths_are_padded():
    with rc.local([ragged_table()]) as client:
        insert_ragged(client, [1, 3, 2, 1])
        batches = [batch.data["steps"].tolist() for batch in ReplayDataset(client, "t", 2, num_batches=2)]
    assert batches == [[[1, 0, 0], [1, 1, 1]], [[1, 1], [1, 0]]]


def test_a_batch_is_drawn_once_and_only_when_read(client):
    batch = next(iter(ReplayDataset(client, "t", 32)))
    moved = pin_memory(batch).to("cpu", non_blocking=True)
    assert batch and "not drawn" in repr(batch)
    assert client.info("t").num_sampled == 0
    assert rows([moved]) == rows([batch]) == batch[1]["x"].tolist() == rows([pickle.loads(pickle.dumps(batch))])
    assert client.info("t").num_sampled == 32


def test_pinning_waits_for_the_read(client, monkeypatch):
    monkeypatch.setattr(_tensors, "can_pin", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: torch.full_like(tensor, -1))
    batch = pin_memory(next(iter(ReplayDataset(client, "t", 2))))
    assert client.info("t").num_sampled == 0
    assert rows([batch]) == [-1, -1]


def test_tensors_reach_the_device_before_the_transform():
    with rc.local([prioritized()]) as client:
        client.insert("t", every_kind())
        dataset = ReplayDataset(client, "t", 2, device="meta", transform=lambda batch: {"seen": batch})
        on_device = next(iter(dataset))["seen"]
        moved = next(iter(ReplayDataset(client, "t", 2))).to("meta")
        for info, data in (on_device, moved):
            assert {each.device.type for each in (*info, *data["pair"], *data["halves"])} == {"meta"}
            assert set(data["text"]) <= set(TEXTS)


def test_an_update_is_a_snapshot_and_may_carry_a_gradient(client):
    with ReplayDataset(client, "t", 1) as dataset:
        key, priority = next(iter(dataset)).info.key, torch.tensor([3.0], requires_grad=True) * 1
        dataset.update_priorities(key, priority)
        priority.zero_()
        dataset.flush()
        assert client.get("t", key).info.priority == 3


def test_reading_in_a_worker_points_to_transform(client):
    loader = DataLoader(ReplayDataset(client, "t", 2), batch_size=None, num_workers=1, collate_fn=lambda b: b.data)
    with pytest.raises(rc.InvalidInputError, match="transform="):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_batching_again_is_refused(client, workers):
    with pytest.raises(rc.InvalidInputError, match="batch_size=None"):
        next(iter(DataLoader(ReplayDataset(client, "t", 2), num_workers=workers)))


WORKERS = pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])


@WORKERS
def test_the_beta_schedule_runs_on_from_pass_to_pass(client, workers):
    steps = []
    dataset = ReplayDataset(client, "t", 2, num_batches=3, start_step=10, beta=lambda step: steps.append(step) or 1.0)
    loader = DataLoader(dataset, batch_size=None, **workers)
    assert len(loader) == 3
    assert len(rows(loader) + rows(loader)) == 12
    assert steps == list(range(10, 16))


@WORKERS
def test_each_pass_shuffles_the_items_of_its_time(client, workers):
    loader = DataLoader(ReplayDataset(client, "t", 4, epochs=1, seed=1), batch_size=None, **workers)
    first, second = rows(loader), rows(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(10))
    next(iter(loader)).claim()
    numbered(client, 11, start=10)
    assert sorted(rows(loader)) == list(range(21))


@WORKERS
def test_an_epoch_of_an_empty_table_is_refused(client, workers):
    client.clear("t")
    with pytest.raises(rc.InvalidInputError, match="holds 0 items"):
        rows(DataLoader(ReplayDataset(client, "t", 4, epochs=1), batch_size=None, **workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_updates_arrive_during_epochs(client, workers):
    dataset = ReplayDataset(client, "t", 10, epochs=2)
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=workers))
    dataset.update_priorities(next(batches).info.key, 4.0)
    assert next(batches).info.priority.tolist() == [4] * 10


def test_a_remote_dataset_pickles_into_one_that_stands_alone():
    with rc.Server([prioritized()]) as server, rc.connect(server.address) as client:
        numbered(client, 1, start=5)
        with ReplayDataset(client, "t", 2, num_batches=1) as original:
            pickled = pickle.dumps(original)
        with pickle.loads(pickled) as dataset:
            assert rows(DataLoader(dataset, batch_size=None, num_workers=1)) == rows(dataset) == [5, 5]


def test_a_copy_of_an_embedded_dataset_says_why_it_cannot_be_read(client):
    with pytest.raises(rc.InvalidInputError, match=r"rc\.Server"):
        iter(copy.deepcopy(ReplayDataset(client, "t", 2)))


def test_a_closed_dataset_refuses_to_draw(client):
    with ReplayDataset(client, "t", 2) as dataset:
        batch = next(iter(dataset))
    with pytest.raises(rc.ClosedError):
        batch.claim()


@pytest.mark.parametrize("option", [{"device": "nowhere"}, {"transform": 3}, {"num_batches": -1}])
def test_bad_options_are_refused_at_once(client, option):
    with pytest.raises(rc.InvalidInputError, match=next(iter(option))):
        ReplayDataset(client, "t", 2, **option)
