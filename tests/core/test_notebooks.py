"""What clients, loaders, writers and tables show of themselves."""

import socket
from xml.etree import ElementTree

import numpy as np

import replay_core as rc

NAME = "<script>alert('t')</script> & $x$"


def texts_of(page):
    return list(ElementTree.fromstring(f"<p>{page.replace('<br>', '').replace('<hr>', '')}</p>").itertext())


def test_a_summary_has_the_fields_fill_and_histograms_and_keeps_names_as_text(serve):
    client = serve(rc.Table(NAME, 100, sampler=rc.Prioritized()), rc.Table("empty", 5))
    keys = client.insert(NAME, {"<b>x": np.zeros((60, 3), np.float32)}, priorities=[1] * 50 + [9] * 10)
    client.delete(NAME, keys[10:50])
    summary = client.summary(NAME)
    assert summary.priority.counts.tolist() == [10] + [0] * 18 + [10]
    assert summary.age.edges[[0, -1]].tolist() == [0, 59] and summary.age.counts[5:15].sum() == 0
    assert "20 of 100 items (20%), 240 bytes" in repr(summary)
    for page in (summary._repr_html_(), client._repr_html_()):
        assert {NAME, "<b>x", "float32 (3,)", "priority: 1 to 9"} <= set(texts_of(page))
    assert "empty" in texts_of(client._repr_html_()) and client.info(NAME).num_sampled == 0


def test_a_table_of_steps_with_equal_priorities_has_a_summary():
    with rc.local([rc.Table("t", 9)]) as client:
        writer = client.env_writer({"t": rc.Steps()}, autoreset="disabled")
        writer.reset(0)
        writer.step(0, 1, 0.0, False, False)
        assert client.summary("t").priority.counts.tolist() == [1]


def test_a_client_whose_server_is_away_shows_its_plain_form():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with rc.connect(address) as client:
            assert client._repr_html_() is None and address in repr(client)


def test_reprs_say_what_a_thing_is_for_and_how_it_stands():
    with rc.local([rc.Table("t", 9, sampler=rc.Prioritized())]) as client:
        envs = client.env_writer({"t": rc.Transitions(n_step=2)}, autoreset="disabled")
        envs.reset(0)
        envs.step(0, 1, 0.0, False, False)
        assert "1 envs in disabled mode into {'t': 'Transitions'}, 1 items unconfirmed" in repr(envs)
        envs.close()
        loader = client.loader("t", 4)
        loader.update_priorities(next(loader).info.key, np.ones(4))
        assert "of ['t'], batches of (4,), at step 1, 1 updates pending" in repr(loader)
        trajectories = client.trajectory_writer(2)
        trajectories.append({"x": 0})
        assert "at step 1 of its episode, 0 items unconfirmed" in repr(trajectories)
        assert "embedded, tables ['t']" in repr(client)
    assert all(repr(each).endswith("closed>") for each in (client, envs, loader, trajectories))
