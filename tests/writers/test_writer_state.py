"""A writer that is resumed from its state, beside the checkpoint made with it, writes what it would have written."""

import contextlib
import io
import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import replay_core as rc
from tests.interrupts.tracing import Interrupt
from tests.storage.support import as_lists

ENVS = 3
LENGTHS = np.array([4, 7, 50])  # of each env's episodes
STEPS = 16
FIXTURE = Path(__file__).with_name("states-1")


def vectors(step):
    return step + np.arange(2 * ENVS, dtype=np.float32).reshape(ENVS, 2) / 8


def screens(step):
    pixels = np.zeros((ENVS, 40, 40), np.uint8)
    pixels[:, step % 40] = 1 + np.arange(ENVS)[:, None]
    pixels[:, 30:] = np.random.default_rng(0).integers(256, size=(10, 40))
    return {"pixels": pixels, "note": [f"é{step}/{env}" for env in range(ENVS)], "state": vectors(step)}


def stacks(step):
    return np.stack([screens(step + back)["pixels"] for back in range(3)], axis=1)


def clouds(step):
    return [np.full((1 + (step + env) % 3, 2), step, np.float32) for env in range(ENVS)]


def play(writer, observe, steps, mode):
    """Envs whose values depend only on the step. Step 0 is the first reset, and one env is cut off at step 10."""
    for step in steps:
        if step == 0:
            writer.reset(observe(0))
            continue
        ended = step % LENGTHS == 0
        is_reset = (mode == "next_step") & (step > 1) & ((step - 1) % LENGTHS == 0)
        writer.step(
            step + np.arange(ENVS), observe(step), np.where(is_reset, 0, step), ended & (step % 8 > 0),
            ended & (step % 8 == 0), extras={"logp": np.full(ENVS, -step / 4)},
            final_obs=observe(100 + step) if mode == "same_step" else None,
        )  # fmt: skip
        if mode == "disabled":
            writer.reset(observe(200 + step), mask=ended)
        if step == 10:
            writer.reset(observe(300), mask=np.arange(ENVS) == 2)


def by_reward(batch):
    return 1 + np.abs(batch["reward"]).reshape(len(batch["reward"]), -1).sum(1)


CLOUD = rc.Field((None, 2), "float32")
CLOUD_STEP = {
    "obs": CLOUD, "next_obs": CLOUD, "action": np.int64(0), "reward": np.float32(0), "discount": np.float32(0),
    "terminated": False, "truncated": False, "extras": {"logp": 0.0},
}  # fmt: skip
# Each has its observations, its autoreset mode, its kinds and the writer's other options.
CASES = {
    "steps": (vectors, "next_step", {"a": rc.Steps(horizon=3)}, {}),
    "whole episodes of steps": (vectors, "disabled", {"a": rc.Steps(horizon="episode")}, {"priority": by_reward}),
    "transitions": (vectors, "same_step", {"a": rc.Transitions(5)}, {"priority": by_reward}),
    "steps of frames": (screens, "next_step", {"a": rc.Steps(frame_stack={"pixels": 4})}, {}),
    "stacked": (stacks, "same_step", {"a": rc.Steps(stacked=True), "b": rc.Transitions(2, stacked=True)}, {}),
    "several kinds": (
        screens,
        "disabled",
        {
            "a": rc.Sequences(4, stride=3, burn_in=2, frame_stack={"pixels": 2}, first_only="extras/logp"),
            "b": rc.Episodes(),
            "c": rc.Sequences(5, across_episodes=True),
            "d": rc.Steps(horizon=2),
        },
        {},
    ),
    "codecs": (
        screens,
        "next_step",
        {"a": rc.Transitions(3, frame_stack={"pixels": 2}), "b": rc.Steps()},
        {"compress": {"obs/pixels": rc.Jpeg(), "obs/state": rc.Zstd()}},
    ),
    "varying": (clouds, "next_step", {"a": rc.Steps(), "b": rc.Transitions(3)}, {}),
}


def tables_of(case):
    observe, _, kinds, _ = CASES[case]
    signature = CLOUD_STEP if observe is clouds else None
    return [rc.Table(name, 1000, sampler=rc.Prioritized(), signature=signature) for name in kinds]


def writer_of(client, case):
    _, mode, kinds, options = CASES[case]
    return client.env_writer(kinds, num_envs=ENVS, autoreset=mode, **options)


def play_case(writer, case, steps):
    observe, mode, _, _ = CASES[case]
    play(writer, observe, steps, mode)


@contextlib.contextmanager
def service(how, tables, restore=None):
    """A client, and a function that saves all tables to a folder."""
    with contextlib.ExitStack() as stack:
        if how == "embedded":
            client = stack.enter_context(rc.local(tables, restore=restore and restore / "0"))
            savers = [client]
        else:
            folders = [restore and restore / str(shard) for shard in range(2 if how == "sharded" else 1)]
            savers = [stack.enter_context(rc.Server(tables, restore=folder)) for folder in folders]
            addresses = [server.address for server in savers]
            client = stack.enter_context(rc.connect(addresses if how == "sharded" else addresses[0]))
        yield client, lambda folder: [each.checkpoint(folder / str(shard)) for shard, each in enumerate(savers)]


def contents(client):
    """The items in order, with their priorities; for steps, also the windows around them."""
    found = {}
    for name, info in client.info().items():
        views = [None, rc.Sequences(6, burn_in=2, across_episodes=True)] if info.steps else [None]
        batches = [client.get_items(name, client.keys(name), view=view) for view in views]
        found[name] = [info.pending_steps, batches[0].info.priority.tolist(), *(as_lists(b.data) for b in batches)]
    return found


def never_stopped(how, case, steps=STEPS):
    with service(how, tables_of(case)) as (client, _):
        with writer_of(client, case) as writer:
            play_case(writer, case, range(steps))
        return contents(client)


def resumed(how, case, stops, folder):
    """Each run goes on for a little after its save, and that is lost."""
    state = restore = None
    for number, (start, stop) in enumerate(zip([0, *stops], [*stops, None])):
        with service(how, tables_of(case), restore) as (client, save):
            with writer_of(client, case) as writer:
                if state is not None:
                    writer.load_state_dict(state)
                play_case(writer, case, range(start, STEPS if stop is None else stop))
                if stop is not None:
                    state = json.loads(json.dumps(writer.state_dict()))
                    restore = folder / str(number)
                    save(restore)
                    play_case(writer, case, range(stop, stop + 2))
            found = contents(client)
    return found


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_run_that_is_stopped_after_every_step_stores_the_same(case, tmp_path):
    """The stops include those before the first reset and step, twice in a row, and just before the close."""
    expected = never_stopped("embedded", case)
    assert all(each[1] for each in expected.values())
    assert resumed("embedded", case, [*range(7), *range(6, STEPS + 1)], tmp_path) == expected


@pytest.mark.parametrize("how", ["served", "sharded"])
@pytest.mark.parametrize("case", ["steps of frames", "several kinds"])
@pytest.mark.slow
def test_it_does_so_on_servers(how, case, tmp_path):
    assert resumed(how, case, [6, 10, STEPS], tmp_path) == never_stopped(how, case)


@pytest.mark.slow
def test_a_state_may_follow_its_checkpoint_and_passes_through_pickle_and_torch(tmp_path):
    import torch

    with service("embedded", tables_of("several kinds")) as (client, _):
        writer = writer_of(client, "several kinds")
        play_case(writer, "several kinds", range(6))
        client.checkpoint(tmp_path / "0")
        file = io.BytesIO()
        torch.save({"writer": pickle.loads(pickle.dumps(writer.state_dict()))}, file)
    with service("embedded", tables_of("several kinds"), tmp_path) as (client, _):
        with writer_of(client, "several kinds") as writer:
            writer.reset(screens(77))  # the state takes its place
            writer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["writer"])
            play_case(writer, "several kinds", range(6, STEPS))
        assert contents(client) == never_stopped("embedded", "several kinds")


def in_two_runs(tmp_path, make_writer, before, after, tables=None):
    """What a table holds after both parts, with a resume between them and without."""
    tables = tables or [rc.Table("t", 100)]
    with rc.local(tables) as client:
        with make_writer(client) as writer:
            before(writer)
            state = writer.state_dict()
            client.checkpoint(tmp_path)
            after(writer)
        expected = contents(client)
    with rc.local(tables, restore=tmp_path) as client:
        with make_writer(client) as writer:
            writer.load_state_dict(state)
            after(writer)
        assert expected["t"][1]
        return contents(client), expected


def test_the_actions_that_an_async_pool_works_on_are_kept(tmp_path):
    def answer(writer, sent_to, envs, step):
        notes = [f"{step}/{env}" for env in sent_to]
        results = np.full(2, step), np.ones(2), np.zeros(2, bool), np.zeros(2, bool)
        writer.step(10 * step + np.array(sent_to), *results, extras=notes, env_ids=envs, action_ids=sent_to)

    def before(writer):
        writer.reset(np.zeros(4, int))
        answer(writer, [0, 1], [0, 1], 1)
        writer.step([1, 2, 3], [5], [1], [False], [False], extras=list("xyz"), env_ids=[1], action_ids=[1, 2, 3])

    found, expected = in_two_runs(
        tmp_path,
        lambda client: client.env_writer({"t": rc.Transitions(2)}, num_envs=4, autoreset="disabled"),
        before,
        lambda writer: answer(writer, [0, 1], [3, 2], 2),
    )
    assert found == expected


def test_a_single_env_of_a_graph_space_needs_its_env_again(tmp_path):
    env = gym.Env()
    env.observation_space = gym.spaces.Graph(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(3), seed=0)
    env.action_space = gym.spaces.Discrete(2)
    graphs = [env.observation_space.sample(num_nodes=2 + step) for step in range(5)]

    def make_writer(client, **options):
        return client.env_writer({"t": rc.Episodes()}, **options or {"env": env})

    def before(writer):
        writer.reset(graphs[0])
        writer.step(1, graphs[1], 1.0, False, False)
        states.append(writer.state_dict())

    states = []
    found, expected = in_two_runs(tmp_path, make_writer, before, lambda w: w.step(0, graphs[4], 2.0, True, False))
    assert found == expected
    with rc.local([rc.Table("t", 100)]) as client, pytest.raises(rc.InvalidInputError, match="pass the same env="):
        make_writer(client, autoreset="disabled").load_state_dict(states[0])


def test_a_life_that_ale_has_just_lost_is_no_reset(tmp_path):
    def step(writer, frame, has_ended):
        info = {"env_id": np.arange(1), "frame_number": np.array([frame]), "episode_frame_number": np.array([frame])}
        writer.step([0], [[frame]], [1.0], [has_ended], [False], info)

    def before(writer):
        writer.reset([[0]])
        step(writer, 1, False)
        step(writer, 2, True)

    def make_writer(client):
        return plain_writer(client, rc.Steps(), num_envs=1, autoreset="next_step")

    found, expected = in_two_runs(tmp_path, make_writer, before, lambda writer: step(writer, 3, False))
    assert found == expected and len(found["t"][1]) == 3


def test_a_load_that_ctrl_c_cuts_short_can_be_made_again():
    def trial(interrupt):
        with rc.local([rc.Table("t", 10)]) as client:
            with plain_writer(client, rc.Episodes()) as writer:
                interrupt.call(writer.load_state_dict, state)
                if writer.state_dict() != state:
                    writer.load_state_dict(state)
            assert contents(client) == expected

    with rc.local([rc.Table("t", 10)]) as client:
        with plain_writer(client, rc.Episodes()) as writer:
            play(writer, vectors, range(3), "disabled")
            state = writer.state_dict()
        expected = contents(client)
    for whole in Interrupt(10**9), Interrupt(10**9):  # the first fills the caches
        trial(whole)
    lines = len(whole.places)
    for number in [*range(0, lines, 50), *range(lines - 60, lines)]:  # only the last lines change the writer
        trial(Interrupt(number))


def test_a_step_that_was_missed_is_still_missed(tmp_path):
    def before(writer):
        play(writer, vectors, range(3), "disabled")
        with pytest.raises(rc.SignatureError):
            writer.step(np.zeros(ENVS, int), np.zeros(5), *np.zeros((3, ENVS)))

    def after(writer):
        with pytest.raises(rc.InvalidInputError, match="has missed a step"):
            play(writer, vectors, [3], "disabled")
        play(writer, vectors, range(3), "disabled")

    found, expected = in_two_runs(tmp_path, lambda client: plain_writer(client, rc.Steps()), before, after)
    assert found == expected


def test_a_trajectory_writer_goes_on_with_its_history(tmp_path):
    def make_items(writer, steps):
        for step in steps:
            writer.append({"action": step})
            writer.append({"obs": screens(step)["pixels"][0], "more": {"note": f"é{step}"}}, partial=True)
            history = writer.history
            if writer.episode_steps >= 3:
                item = history["obs"][-3:], history["action"][-4:-1], history["more"]["note"][-2]
                writer.create_item("t", item, priority=float(writer.episode_steps))

    def before(writer):
        writer.configure(("action",), keep=5)
        make_items(writer, range(4))

    def make_writer(client):
        return client.trajectory_writer(3, compress={"obs": rc.Zstd()})

    found, expected = in_two_runs(tmp_path, make_writer, before, lambda writer: make_items(writer, range(4, 8)))
    assert found == expected


def plain_writer(client, kind, **options):
    return client.env_writer({"t": kind}, **{"num_envs": ENVS, "autoreset": "disabled", **options})


@pytest.mark.parametrize("kind", [rc.Steps(horizon=2), rc.Transitions(2)], ids=["steps", "transitions"])
@pytest.mark.parametrize("how", ["embedded", "sharded"])
def test_a_state_is_refused_beside_any_other_checkpoint(how, kind, tmp_path):
    tables = [rc.Table("t", 100)]
    with service(how, tables) as (client, save):
        writer = plain_writer(client, kind)
        play(writer, vectors, range(4), "disabled")
        writer.flush()
        save(tmp_path / "older")
        play(writer, vectors, range(4, 6), "disabled")
        state = writer.state_dict()
        with plain_writer(client, kind) as other:  # what others write does not matter
            play(other, vectors, range(3), "disabled")
        save(tmp_path / "own")
        writer.close()
        save(tmp_path / "closed")
    for folder, cause in (None, "not restored"), ("older", "older than the state"), ("closed", "ends that close adds"):
        with service(how, tables, folder and tmp_path / folder) as (client, _):
            writer = plain_writer(client, kind)
            with pytest.raises(rc.InvalidInputError, match=f"does not fit table 't'.*{cause}"):
                writer.load_state_dict(state)
            play(writer, vectors, range(3), "disabled")
    with service(how, tables, tmp_path / "own") as (client, _):
        plain_writer(client, kind).load_state_dict(state)
    if how == "sharded":
        with rc.local(tables) as client, pytest.raises(rc.InvalidInputError, match="saved with 2 shards"):
            plain_writer(client, kind).load_state_dict(state)


def test_a_state_is_refused_by_another_kind_of_writer():
    kind = rc.Sequences(8)
    with rc.local([rc.Table("t", 100), rc.Table("u", 100)]) as client:
        first = plain_writer(client, kind)
        play(first, screens, range(3), "disabled")
        state = first.state_dict()
        for writer, given, message in [
            (first, state, "has stepped already"),
            (plain_writer(client, kind, num_envs=4), state, "num_envs=3, and this writer has 4"),
            (plain_writer(client, kind, autoreset="same_step"), state, "autoreset='disabled'"),
            (plain_writer(client, rc.Sequences(8, stride=2)), state, r"items\['t'\].stride=8"),
            (plain_writer(client, rc.Steps()), state, "'Sequences', and this writer has 'Steps'"),
            (client.env_writer({"u": kind}, num_envs=ENVS, autoreset="disabled"), state, r"tables=\['t'\]"),
            (plain_writer(client, kind, compress=False), state, "compress= for field obs/pixels"),
            (client.trajectory_writer(2), state, "from client.env_writer"),
            (plain_writer(client, kind), {**state, "version": 2}, "reads version 1"),
            (plain_writer(client, kind), {**state, "content": state["content"].replace("2", "3")}, "damaged"),
            (plain_writer(client, kind), client.loader("t", 1).state_dict(), "expected what a writer's state_dict"),
        ]:
            with pytest.raises(rc.InvalidInputError, match=message):
                writer.load_state_dict(given)
        first.close()
        with pytest.raises(rc.ClosedError):
            first.state_dict()


def test_a_state_does_not_wait_for_the_draws_of_its_own_thread():
    limiter = rc.SampleToInsertRatio(1, min_size=3, error_buffer=4)
    with rc.local([rc.Table("t", 100, limiter=limiter)]) as client:
        writer = plain_writer(client, rc.Steps())
        play(writer, vectors, range(3), "disabled")
        client.sample("t", 1)
        play(writer, vectors, range(3, 9), "disabled")
        with pytest.raises(rc.ReplayError, match="wait for this thread's own draws"):
            writer.state_dict()
        while client.can_sample("t"):
            client.sample("t", 1)
        assert writer.state_dict()["version"] == 1


def write_fixture(folder):
    """It has written `states-1/`, which is never written again."""
    for case in ("several kinds", "codecs"):
        with service("embedded", tables_of(case)) as (client, save):
            writer = writer_of(client, case)
            play_case(writer, case, range(6))
            save(folder / case.replace(" ", "-"))
            (folder / case.replace(" ", "-") / "writer.json").write_text(json.dumps(writer.state_dict()))
    with rc.local([rc.Table("t", 1)]) as client, client.trajectory_writer(2) as writer:
        writer.append({"obs": np.arange(2.0), "note": "é"})
        (folder / "trajectory.json").write_text(json.dumps(writer.state_dict()))


@pytest.mark.parametrize("case", ["several kinds", "codecs"])
def test_a_stored_state_goes_on(case):
    folder = FIXTURE / case.replace(" ", "-")
    with service("embedded", tables_of(case), folder) as (client, _):
        with writer_of(client, case) as writer:
            writer.load_state_dict(json.loads((folder / "writer.json").read_text()))
            play_case(writer, case, range(6, STEPS))
        found, expected = contents(client), never_stopped("embedded", case)
    if case == "codecs":  # another release of the JPEG library may code the first frames otherwise
        found, expected = ([item["obs"]["state"] for item in each["a"][2]] for each in (found, expected))
    assert found == expected


def test_a_stored_history_goes_on():
    with rc.local([rc.Table("t", 1)]) as client, client.trajectory_writer(2) as writer:
        writer.load_state_dict(json.loads((FIXTURE / "trajectory.json").read_text()))
        assert writer.history["obs"][:].numpy().tolist() == [[0, 1]] and writer.history["note"][0].numpy() == "é"
