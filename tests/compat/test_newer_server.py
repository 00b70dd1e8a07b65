"""A server of a later release may describe selectors and limiters that this client lacks."""

import contextlib
import json
import math
import pickle

import numpy as np
import pytest

import replay_core as rc
import replay_reverb as reverb
from replay_core.cli import main
from replay_core.protocol import table_info
from tests.core.support import numbers

# What becomes of each rule's message, and the name that the client must then show.
CHANGES = {
    "a new kind": (lambda rule: setattr(rule, "kind", "Later"), "Later"),
    "a new class beside the nearest kind": (lambda rule: setattr(rule, "name", "Later"), "Later"),
    "a new setting": (lambda rule: rule.settings.append(math.inf), "Prioritized"),
}


@pytest.fixture(params=CHANGES)
def sampler_name(request, monkeypatch):
    """Makes this process's servers answer as later ones."""
    change, name = CHANGES[request.param]
    put_info = table_info.put_info

    def put_later_info(field, info):
        put_info(field, info)
        for rule in (field[-1].sampler, field[-1].remover, field[-1].limiter):
            change(rule)

    monkeypatch.setattr(table_info, "put_info", put_later_info)
    return name


@pytest.fixture(params=[1, 2], ids=["one server", "shards"])
def client(request, sampler_name):
    tables = [rc.Table("t", 100, sampler=rc.Prioritized(1.0), seed=0), rc.Table.queue("queue", 100)]
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(rc.Server(tables)).address for _ in range(request.param)]
        yield stack.enter_context(rc.connect(addresses if len(addresses) > 1 else addresses[0]))


def test_info_names_the_rule(client, sampler_name):
    info = client.info("t")
    assert isinstance(info.sampler, rc.Selector)
    assert isinstance(info.limiter, rc.Limiter)
    assert info.sampler.name == sampler_name
    assert info.sampler.settings[0] == 1.0
    assert pickle.loads(pickle.dumps(info)) == info
    with pytest.raises(rc.InvalidInputError, match=sampler_name):
        rc.Table("copy", 10, sampler=info.sampler)


def test_sampling_and_updates_work(client):
    keys = client.insert("t", numbers(2), priorities=[1, 3])
    info, data = client.sample("t", 100)
    np.testing.assert_allclose(info.probability, np.where(data["x"] == 1, 0.75, 0.25))
    with client.loader("t", 8, prefetch=True) as loader:
        next(loader)
        loader.update_priorities(keys, [1, 0])
        assert next(loader).data["x"].tolist() == [0] * 8


def test_a_queue_gives_each_item_once(client, tmp_path):
    np.savez(tmp_path / "items.npz", **numbers(10))
    assert rc.load(client, "queue", tmp_path / "items.npz") == 10
    with client.trajectory_writer(1) as writer:
        writer.append({"x": 10})
        writer.create_item("queue", {"x": writer.history["x"][-1]})
    assert sorted(client.sample("queue", 11).data["x"]) == list(range(11))


def test_the_command_line_and_a_reverb_client_show_the_table(sampler_name, capsys):
    with rc.Server([rc.Table("t", 100, sampler=rc.Prioritized(1.0))]) as server:
        assert main(["info", server.address]) == 0
        assert sampler_name in capsys.readouterr().out
        assert main(["info", server.address, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["t"]["sampler"]["type"] == sampler_name
        assert reverb.Client(server.address).server_info()["t"].max_size == 100


@pytest.mark.parametrize(("known", "later"), [("float16", "float8_e4m3"), ("dict", "dataclass")])
def test_a_signature_that_cannot_be_read_hides_no_table(monkeypatch, known, later):
    put_info = table_info.put_info

    def put_later_info(field, info):
        put_info(field, info)
        field[-1].signature = field[-1].signature.replace(known, later)

    monkeypatch.setattr(table_info, "put_info", put_later_info)
    plain = rc.Field((), "int64")
    tables = [rc.Table("later", 10, signature={"x": ((), "float16")}), rc.Table("plain", 10, signature=plain)]
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        assert {name: info.signature for name, info in client.info().items()} == {"later": None, "plain": plain}
