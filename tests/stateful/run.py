"""One seeded run: a service, all that writes to it and reads from it, and the operations that are interleaved."""

import collections
import contextlib
import math
import time

import numpy as np

import replay_core as rc
from replay_core.checkpoint import files, items, segments
from replay_core.checkpoint.segments import SegmentIndex
from replay_core.engine.large_reads import LargeRead
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE
from tests.core.support import eventually
from tests.stateful import data
from tests.stateful.audit import Auditor
from tests.stateful.data import EPISODE, GAMMA, STACK, History, same
from tests.stateful.holding import WAIT, Held

STACKS = {"frame_stack": {"frame": STACK}}
# The tables of each env writer, by whether its observations are rich.
KINDS = {
    False: {"plain": rc.Steps(horizon=2, mutable="extras/state"), "episodes": rc.Episodes()},
    True: {
        "rich": rc.Steps(mutable="extras/state", **STACKS),
        "transitions": rc.Transitions(3, GAMMA, **STACKS),
        "sequences": rc.Sequences(4, stride=2, **STACKS),
    },
}
CUT_WHEN_WRITTEN = {
    table: kind for kinds in KINDS.values() for table, kind in kinds.items() if not isinstance(kind, rc.Steps)
}
STEP_TABLES = ["plain", "rich"]
DRAWN_TABLES = [*STEP_TABLES, *CUT_WHEN_WRITTEN, "items", "trajectories"]
SEQUENCES = rc.Sequences(3, burn_in=1)
WHOLE = rc.Sequences(3, burn_in=1, whole=True, keys=True)
VIEWS = [
    rc.Transitions(1, GAMMA),
    rc.Transitions(4, GAMMA),
    SEQUENCES,
    rc.Sequences(5, across_episodes=True),
    rc.Window({"obs": [-2, 0, 3], "action": [0], "extras/state": [-1, 0, 1, 5]}),
    rc.Hindsight(
        reward=lambda achieved, goal: (achieved == goal).astype(np.float32), achieved="obs/id", desired="obs/goal"
    ),
]
LONGEST_PAYLOAD = {"items": 120_000, "jobs": 3000}
QUEUE_SIZE = 200
LARGE_BYTES = 2**15  # calls count as large from here on, which makes large ones cheap
LARGE_ROWS = 257
# Where a save is held: before it has read any blob, before it writes any, within its segment, and once it has them all.
SAVE_POINTS = [(items, "mark_blobs"), (SegmentIndex, "save"), (segments, "next_block"), (files, "checkpoint_parts")]

OPERATIONS = {}  # with how often each is chosen


def operation(weight):
    def register(method):
        OPERATIONS[method] = weight
        return method

    return register


def tables_for(rng):
    """In half of the runs all items leave in order, for which the store places blobs another way."""
    removers = [rc.Fifo()] if rng.random() < 0.5 else [rc.Uniform(), rc.MinHeap(), rc.Lifo(), rc.Fifo()]

    def table(name, max_size, remover=None, **options):
        remover = remover or removers[rng.integers(len(removers))]
        return rc.Table(name, max_size, sampler=rc.Prioritized(), remover=remover, seed=0, **options)

    item = {
        "id": rc.Field((), "int64"),
        "state": rc.Field((2,), "int64"),
        "text": rc.Field((), str),
        "payload": rc.Field((None,), "uint8"),
    }
    return [
        table("plain", int(rng.choice([100, 1500])), rc.Fifo()),
        table("rich", 200, rc.Fifo(), max_bytes=int(rng.choice([10**5, 10**7])), signature=data.rich_signature()),
        table("transitions", 60, signature=data.rich_signature()),
        table("sequences", 40, max_bytes=10**5, signature=data.rich_signature(4)),
        table("episodes", 50),
        table("trajectories", 50),
        table("items", 300, max_bytes=int(rng.choice([2**20, 2**24])), signature=item),
        rc.Table.queue("jobs", QUEUE_SIZE, signature=item),
    ]


class Envs:
    """An env writer, and the envs that it records."""

    def __init__(self, client, history, count, is_rich):
        self.is_rich = is_rich
        self.writer = client.env_writer(KINDS[is_rich], num_envs=count, autoreset="disabled", flush_interval=math.inf)
        self._history = history
        self._ids = np.zeros(count, np.int64)
        self.reset(np.ones(count, bool))

    def __len__(self):
        return len(self._ids)

    def reset(self, mask):
        self._ids = self._ids.copy()
        self._ids[mask] = self._history.begin_episodes(mask.sum())
        self.writer.reset(data.obs_of(self._ids, self.is_rich), mask=mask)

    def step(self):
        actions = self._ids
        self._ids = actions + 1
        episodes = actions // EPISODE
        ends = self._ids % EPISODE == data.length_of(episodes)
        obs = data.obs_of(self._ids, self.is_rich)
        extras = data.extras_of(actions, self.is_rich)
        is_terminal = episodes % 2 == 0
        self.writer.step(actions, obs, data.reward_of(actions), ends & is_terminal, ends & ~is_terminal, extras=extras)
        self._history.steps[episodes] += 1
        if ends.any():
            self.reset(ends)


class Run:
    """`transport` is "embedded", or one that `rc.connect` takes."""

    def __init__(self, seed, transport, has_disk, folder):
        self.rng = np.random.default_rng(seed)
        self.done = []  # the operations' names
        self._transport = transport
        self._tables = tables_for(self.rng)
        self._options = {"checkpoint_dir": folder / "saves", "disk_dir": folder / "data" if has_disk else None}
        self._history = History()
        self._version = 0
        self._ids = {}  # by key, once it has been seen
        self._priorities = {}  # by key, once it has been given one
        self._gone = set()  # keys
        self._steps_written = collections.Counter()
        self._queued = []  # keys, oldest first
        self._leased = []

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self._service.close()

    def _start(self):
        with contextlib.ExitStack() as stack:
            self._auditor = stack.enter_context(Auditor().watching())
            if self._transport == "embedded":
                self.client = self._other_client = stack.enter_context(rc.local(self._tables, **self._options))
                self._engine = self.client._backend._engine
            else:
                server = stack.enter_context(rc.Server(self._tables, **self._options))
                self.client = stack.enter_context(rc.connect(server.address, transport=self._transport))
                self._other_client = stack.enter_context(rc.connect(server.address, transport=self._transport))
                self._engine = server._service.engine
            self._engine.drawer.large_bytes = min(self._engine.drawer.large_bytes, LARGE_BYTES)
            for table in self._engine.tables.values():
                table.slots.sparse_from = 16  # so that even these small tables condense their slots
            self._envs = []
            self._loaders = []  # each with its table and view
            self._trajectories = self.client.trajectory_writer(keep=3, flush_interval=math.inf)
            self._save = None  # with what it must hold
            self._reads = []  # each with what it must give
            stack.callback(self._let_held_calls_go)
            self._service = stack.pop_all()

    def _let_held_calls_go(self):
        for held, _ in filter(None, [self._save, *self._reads]):
            held.finish()

    def go(self, count):
        """Do so many operations, and then see that an emptied service holds nothing."""
        weights = np.array(list(OPERATIONS.values()))
        for method in self.rng.choice(list(OPERATIONS), count, p=weights / weights.sum()):
            self.done.append(method.__name__)
            method(self)
            self._auditor.audit(self._engine)
        self._wind_down()
        for table in self._tables:
            self.client.clear(table.name)
        self._auditor.audit(self._engine)
        eventually(lambda: self._engine.store.state.live + self._engine.store.state.deferred == 0)

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _take(self, choices):
        return choices.pop(self.rng.integers(len(choices)))

    def _some(self, keys):
        keys = np.asarray(keys, np.int64)
        return keys[self.rng.random(len(keys)) < self._pick([0.05, 0.5, 0.9, 1.0])]

    def _view_for(self, table):
        return self._pick(VIEWS) if table in STEP_TABLES else None

    def _filled_table(self, tables):
        """None if the one that was picked is empty."""
        table = self._pick(tables)
        return table if len(self.client.keys(table)) else None

    def _rows_for(self, table):
        if table == "items":
            return self._pick([1, 16])
        if table == "plain" and self.rng.random() < 0.05:
            return MOST_ROWS_AT_ONCE + 1
        return self._pick([1, 3, 32, 300] if table == "plain" else [1, 3, 32])

    # Checks

    def _check(self, table, view, batch):
        """Returns the rows' ids."""
        info, rows = batch
        if table in LONGEST_PAYLOAD:
            ids = rows["id"]
            same(rows["text"], data.text_of(ids))
            data.check_ragged(rows["payload"], ids, LONGEST_PAYLOAD[table])
            self._history.check_state(table, rows["state"], ids)
        elif table == "trajectories":
            ids = rows["ids"][:, 0]
            same(rows["ids"], ids[:, None] + np.arange(3))
            same(rows["frames"], data.frame_of(rows["ids"]))
            same(rows["text"], data.text_of(ids + 2))
        else:
            ids = self._history.check(table, view or CUT_WHEN_WRITTEN[table], rows)
        for key, own_id, priority in set(zip(info.key.tolist(), ids.tolist(), info.priority.tolist())):
            assert key not in self._gone
            assert self._ids.setdefault(key, own_id) == own_id
            assert self._priorities.setdefault(key, priority) == priority
        return ids

    def _contents(self, client):
        contents = {}
        for table in self._tables:
            keys = client.keys(table.name)
            if len(keys):
                view = SEQUENCES if table.name in STEP_TABLES else None
                info, rows = client.get(table.name, keys, view=view, packed=True)
                contents[table.name] = {"keys": keys, "priorities": info.priority, "rows": rows}
        return contents

    # Writing

    @operation(12)
    def step_envs(self):
        if len(self._envs) < 3 and (not self._envs or self.rng.random() < 0.3):
            is_rich = bool(self.rng.integers(2))
            self._envs.append(Envs(self.client, self._history, self._pick([1, 3, 4 if is_rich else 24]), is_rich))
        envs = self._pick(self._envs)
        for _ in range(self._pick([1, 4, 20])):
            envs.step()
            self._steps_written["rich" if envs.is_rich else "plain"] += len(envs)

    @operation(2)
    def cut_episodes_short(self):
        if self._envs:
            envs = self._pick(self._envs)
            envs.reset(self.rng.random(len(envs)) < 0.5)

    @operation(1.5)
    def close_env_writer(self):
        if self._envs:
            self._take(self._envs).writer.close()

    @operation(3)
    def write_trajectory(self):
        writer = self._trajectories
        ids = self._history.begin_episodes(1) + np.arange(self._pick([2, 5, 20]))
        for own_id, frame, text in zip(ids, data.frame_of(ids), data.text_of(ids)):
            writer.append({"id": own_id, "frame": frame, "text": text})
            if writer.episode_steps >= 3 and self.rng.random() < 0.7:
                history = writer.history
                item = {"ids": history["id"][-3:], "frames": history["frame"][-3:], "text": history["text"][-1]}
                writer.create_item("trajectories", item)
        writer.end_episode()

    def _insert(self, table, count):
        ids = self._history.begin_episodes(math.ceil(count / EPISODE))[0] + np.arange(count)
        payload = data.ragged_of(ids, LONGEST_PAYLOAD[table])
        rows = {"id": ids, "state": data.state_of(ids, 0), "text": data.text_of(ids), "payload": payload}
        priorities = self.rng.integers(1, 9, count).astype(float)
        keys = self.client.insert(table, rows, priorities=priorities, timeout=WAIT).tolist()
        assert not self._ids.keys() & keys
        self._ids.update(zip(keys, ids.tolist()))
        self._priorities.update(zip(keys, priorities))
        return keys

    @operation(8)
    def insert(self):
        self._insert("items", self._pick([1, 10, 120]))

    # Reading

    @operation(12)
    def sample(self):
        if table := self._filled_table(DRAWN_TABLES + STEP_TABLES):
            view = self._view_for(table)
            self._check(table, view, self.client.sample(table, self._rows_for(table), view=view, timeout=0))

    @operation(6)
    def choose_draw(self):
        if table := self._filled_table(DRAWN_TABLES + 2 * STEP_TABLES):
            view = WHOLE if table in STEP_TABLES else None
            keys = self.client.keys(table, view=view)
            sampler = self._pick([None, rc.Uniform(), rc.Recent(newest=10**6), rc.Recent(half_life=20)])
            if len(keys):
                same(self.client.keys(table, at=[0, -1], view=view), keys[[0, -1]])
                batch = self.client.sample(table, self._rows_for(table), view=view, sampler=sampler, timeout=0)
                self._check(table, view, batch)
                assert np.isin(batch.info.key, keys).all()
            if view:
                masks = self.client.get(table, live := self.client.keys(table), view=SEQUENCES).data["mask"]
                same(live[masks.all(1)], keys)

    @operation(3)
    def get(self):
        if table := self._filled_table(DRAWN_TABLES):
            keys = self.rng.choice(self.client.keys(table), self._rows_for(table))
            view = self._view_for(table)
            batch = self.client.get(table, keys, view=view)
            same(batch.info.key, keys)
            self._check(table, view, batch)

    @operation(1)
    def count_steps(self):
        for envs in self._envs:
            envs.writer.flush()
        for table in STEP_TABLES:
            assert self.client.info(table).num_inserted == self._steps_written[table]

    @operation(10)
    def load(self):
        """A batch, and perhaps updates that the next batch must show."""
        if len(self._loaders) < 4:
            table = self._pick(DRAWN_TABLES + 2 * STEP_TABLES)
            view = self._view_for(table)
            prefetch = bool(self.rng.random() < 0.7)
            loader = self.client.loader(table, self._pick([2, 16]), view=view, prefetch=prefetch, timeout=WAIT)
            self._loaders.append((loader, table, view))
        loader, table, view = self._pick(self._loaders)
        if not len(self.client.keys(table)):
            return
        batch = next(loader)
        ids = self._check(table, view, batch)
        if self.rng.random() < 0.5:
            return
        loader.update_priorities(batch.info.key, self._new_priorities(batch.info.key))
        if values := self._new_state(table, view, batch.data, ids):
            loader.update(batch.info.key, values)
        self._check(table, view, next(loader))

    @operation(1.5)
    def close_loader(self):
        if self._loaders:
            self._take(self._loaders)[0].close()

    @operation(3)
    def hold_read(self):
        """Begin a large read, and stop it before it copies, or let one go on."""
        if len(self._reads) == 2 or (self._reads and self.rng.random() < 0.4):
            self._finish_read()
        elif table := self._filled_table(DRAWN_TABLES):
            keys = self.rng.choice(self.client.keys(table), LARGE_ROWS)
            view = SEQUENCES if table in STEP_TABLES else None

            def read():
                return self._other_client.get(table, keys, view=view, packed=True).data

            expected = read()
            self._reads.append((Held(read, LargeRead, "deliver", lambda own, _: own.rows == LARGE_ROWS), expected))

    def _finish_read(self):
        held, expected = self._take(self._reads)
        assert_same_nests(held.finish(), expected)

    # Changing and removing

    def _new_priorities(self, keys):
        priorities = (keys + self.rng.integers(9)) % 9 + 1.0
        self._priorities.update(zip(keys.tolist(), priorities))
        return priorities

    def _new_state(self, table, view, rows, ids):
        """Values for `update` in the shape of these rows, or None if they cannot be written."""
        if table == "items":
            path, mask = "state", ...
        elif isinstance(view, rc.Transitions):
            path, mask = "extras/state", ...
        elif isinstance(view, rc.Sequences):
            path, mask, ids = "extras/state", rows["mask"], rows["action"]
        elif isinstance(view, rc.Window):
            path, mask, ids = "extras/state", rows["mask"]["extras/state"], rows["extras"]["state"][..., 0]
        else:
            return None
        self._version += 1
        self._history.versions_in(table)[ids[mask]] = self._version
        return {path: data.state_of(ids, self._version)}

    @operation(6)
    def write_back(self):
        if table := self._filled_table([*STEP_TABLES, "items"]):
            view = self._view_for(table)
            batch = self.client.sample(table, self._rows_for(table), view=view, timeout=0)
            if values := self._new_state(table, view, batch.data, self._check(table, view, batch)):
                keys = batch.info.key
                assert self.client.update(table, keys, values, view=view, mask=batch.data.get("mask")) == len(keys)

    @operation(3)
    def set_priorities(self):
        table = self._pick(DRAWN_TABLES)
        keys = self._some(self.client.keys(table))
        assert self.client.update_priorities(table, keys, self._new_priorities(keys)) == len(keys)

    @operation(3)
    def delete(self):
        table = self._pick([*DRAWN_TABLES, "items"])
        keys = self._some(self.client.keys(table))
        assert self.client.delete(table, keys) == len(keys)
        self._gone.update(keys.tolist())

    @operation(1)
    def clear(self):
        table = self._pick([*DRAWN_TABLES, "jobs"])
        self._gone.update(self.client.keys(table).tolist())
        self.client.clear(table)
        assert not len(self.client.keys(table))
        if table == "jobs":
            self._queued, self._leased = [], []

    @operation(2)
    def tidy(self):
        self._engine.tables.tidy(self._pick([1, math.inf]))

    # The queue

    @operation(3)
    def enqueue(self):
        if room := QUEUE_SIZE - len(self._queued) - len(self._leased):
            self._queued += self._insert("jobs", min(self._pick([1, 60]), room))

    @operation(4)
    def dequeue(self):
        if not self._queued:
            return
        keys = self._queued[: self._pick([1, 30])]
        lease = self._pick([None, 3600, 3600, 0.001])
        batch = self.client.sample("jobs", len(keys), lease=lease, timeout=0)
        same(batch.info.key, keys)
        self._check("jobs", None, batch)
        if lease is None:
            self._gone.update(keys)
        elif lease == 3600:
            self._leased += keys
        else:
            time.sleep(2 * lease)  # so it has run out
            return
        del self._queued[: len(keys)]

    @operation(3)
    def end_leases(self):
        keys = self._some(self._leased).tolist()
        assert self.client.renew("jobs", keys, lease=3600) == len(keys)
        self._leased = [key for key in self._leased if key not in keys]
        if self.rng.random() < 0.5:
            assert self.client.ack("jobs", keys) == len(keys)
            self._gone.update(keys)
        else:
            assert self.client.nack("jobs", keys) == len(keys)
            self._queued = sorted(self._queued + keys)

    # Checkpoints

    @operation(3)
    def hold_save(self):
        """Begin a checkpoint, and stop it at some point, or let it go on."""
        if self._save is None:
            expected = self._contents(self.client)
            owner, name = self._pick(SAVE_POINTS)
            may_pass = name == "next_block"  # there may be no new blob to write
            self._save = Held(self._other_client.checkpoint, owner, name, may_pass=may_pass), expected
        elif self.rng.random() < 0.6:
            self._finish_save()

    def _finish_save(self):
        (held, expected), self._save = self._save, None
        with rc.open_checkpoint(held.finish(), disk_dir=self._options["disk_dir"]) as restored:
            Auditor().audit(restored._backend._engine)
            assert_same_nests(self._contents(restored), expected)

    def _wind_down(self):
        while self._reads:
            self._finish_read()
        if self._save is not None:
            self._finish_save()
        for each in [*(envs.writer for envs in self._envs), *(each[0] for each in self._loaders), self._trajectories]:
            each.close()

    @operation(0.5)
    def restart(self):
        self._wind_down()
        expected = self._contents(self.client)
        self.client.checkpoint()
        self._service.close()
        self._start()
        assert_same_nests(self._contents(self.client), expected)
        self._queued, self._leased = sorted(self._queued + self._leased), []


def assert_same_nests(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same_nests(actual[name], expected[name])
    elif isinstance(expected, rc.Ragged):
        same(actual.offsets, expected.offsets)
        assert_same_nests(actual.values, expected.values)
    else:
        same(actual, expected)
