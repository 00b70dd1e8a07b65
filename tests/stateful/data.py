"""Self-checking data: every field follows from an id that the row itself holds.

Observation t of episode e has the id `EPISODE * e + t`, and so has the action taken from it. The id 0 is padding.
"""

import numpy as np

import replay_core as rc

EPISODE = 64
STACK = 3
GAMMA = 0.5
LONGEST_TOKENS = 9
_NOISE = np.random.default_rng(0).integers(1, 256, 2**19, np.uint8)
_TEXTS = np.array(["é" * length + str(length) for length in range(37)], object)


def length_of(episodes):
    """In steps, unless it is cut short."""
    return 1 + episodes * 7 % 29


def reward_of(ids):
    return (ids % 5).astype(np.float32)


def text_of(ids):
    return _TEXTS[ids % len(_TEXTS)]


def noise_of(ids, width):
    return np.lib.stride_tricks.sliding_window_view(_NOISE, width)[ids * 31 % 2**18]


def ragged_of(ids, most):
    """An array for each id, with a length below `most`."""
    return [noise_of(each, each * 7919 % most) for each in ids.tolist()]


def frame_of(ids):
    """Most frames differ little from the last, and some don't compress."""
    frames = np.repeat((ids // EPISODE).astype(np.uint8)[..., None], 1600, -1)
    frames[..., :40] = noise_of(ids, 40)
    frames[ids % 11 == 0] = noise_of(ids[ids % 11 == 0], 1600)
    return frames.reshape(*ids.shape, 40, 40)


def obs_of(ids, is_rich):
    obs = {"id": ids, "goal": -ids, "small": noise_of(ids, 12)}
    if is_rich:
        obs |= {"large": noise_of(ids, 1100), "text": text_of(ids), "frame": frame_of(ids)}
    return obs


def extras_of(ids, is_rich):
    extras = {"state": state_of(ids, 0)}
    if is_rich:
        extras["tokens"] = ragged_of(ids, LONGEST_TOKENS)
    return extras


def rich_signature(length=None):
    """Of transitions, or of sequences of that length."""
    steps, observations = ((), ()) if length is None else ((length,), (length + 1,))
    shapes = {"id": (), "goal": (), "small": (12,), "large": (1100,), "frame": (STACK, 40, 40)}
    obs = {name: rc.Field(observations + shape, "uint8" if shape else "int64") for name, shape in shapes.items()}
    obs["text"] = rc.Field(observations, str)
    flag = rc.Field(steps, "bool")
    signature = {
        "obs": obs,
        "action": rc.Field(steps, "int64"),
        "reward": rc.Field(steps, "float32"),
        "terminated": flag,
        "truncated": flag,
        "extras": {"state": rc.Field((*steps, 2), "int64"), "tokens": rc.Field((*steps, None), "uint8")},
    }
    return signature | ({"next_obs": obs, "discount": rc.Field((), "float32")} if length is None else {"mask": flag})


def state_of(ids, versions):
    """The field that is written back."""
    return np.stack(np.broadcast_arrays(ids, versions), -1)


def same(actual, expected):
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected)


def check_ragged(padded, ids, most):
    lengths = ids * 7919 % most
    assert padded.shape[-1] >= lengths.max(initial=0)
    same(padded, noise_of(ids, padded.shape[-1]) * (np.arange(padded.shape[-1]) < lengths[..., None]))


def check_obs(obs, where=...):
    """All fields but the goal are those of the observation's id."""
    obs = {name: value[where] for name, value in obs.items()}
    ids = obs["id"]
    assert (ids >= EPISODE).all()
    same(obs["small"], noise_of(ids, 12))
    if "frame" in obs:
        same(obs["large"], noise_of(ids, 1100))
        same(obs["text"], text_of(ids))
        stacks = np.maximum(ids[..., None] + np.arange(1 - STACK, 1), (ids - ids % EPISODE)[..., None])
        same(obs["frame"], frame_of(stacks))


class History:
    """What has been written so far, as far as ids don't tell it."""

    def __init__(self):
        self.episodes = 0
        self.steps = np.zeros(2**16, np.int64)  # by episode
        self.versions = {}  # by table, and then by id: of the state that was last written back

    def begin_episodes(self, count):
        """Returns their first ids."""
        self.episodes += count
        return EPISODE * np.arange(self.episodes - count + 1, self.episodes + 1)

    def versions_in(self, table):
        if table not in self.versions:
            self.versions[table] = np.zeros(EPISODE * len(self.steps), np.int32)
        return self.versions[table]

    def steps_from(self, ids):
        return self.steps[ids // EPISODE] - ids % EPISODE

    def check_state(self, table, state, ids):
        same(state, state_of(ids, self.versions_in(table)[ids]))

    def check(self, table, view, data):
        """Check rows that a view, or a kind at the time of writing, has cut. Returns the id of each row's step."""
        if isinstance(view, rc.Transitions):
            return self._check_transitions(table, view.n_step, data)
        if isinstance(view, rc.Hindsight):
            return self._check_hindsight(data)
        if isinstance(view, rc.Window):
            return self._check_window(table, view, data)
        return self._check_sequences(table, view, data)

    def _check_extras(self, table, extras, where, ids):
        self.check_state(table, extras["state"][where], ids)
        if "tokens" in extras:
            check_ragged(extras["tokens"][where], ids, LONGEST_TOKENS)

    def _check_ends(self, terminated, last_ids):
        episodes = last_ids // EPISODE
        same(terminated, (last_ids % EPISODE + 1 == length_of(episodes)) & (episodes % 2 == 0))

    def _check_transitions(self, table, n_step, data):
        ids = data["action"]
        spans = np.minimum(n_step, self.steps_from(ids))
        check_obs(data["obs"])
        check_obs(data["next_obs"])
        same(data["obs"]["id"], ids)
        same(data["next_obs"]["id"], ids + spans)
        same(data["reward"], sum(GAMMA**k * reward_of(ids + k) * (k < spans) for k in range(n_step)))
        self._check_ends(data["terminated"], ids + spans - 1)
        same(data["discount"], GAMMA**spans * ~data["terminated"])
        self._check_extras(table, data["extras"], ..., ids)
        return ids

    def _check_hindsight(self, data):
        ids = data["action"]
        goals = data["obs"]["goal"]
        check_obs(data["obs"])
        check_obs(data["next_obs"])
        same(data["next_obs"]["id"], ids + 1)
        is_replaced = goals > 0
        assert ((ids < goals) & (goals <= ids + self.steps_from(ids)) | (goals == -ids)).all()
        same(data["reward"], np.where(is_replaced, goals == ids + 1, reward_of(ids)))
        return ids

    def _check_window(self, table, view, data):
        ids = data["action"][:, 0]
        offsets = np.array(view.fields["extras/state"])
        mask = data["mask"]["extras/state"]
        same(mask[:, offsets >= 0], offsets[offsets >= 0] < self.steps_from(ids)[:, None])
        self.check_state(table, data["extras"]["state"][mask], (ids[:, None] + offsets)[mask])
        mask = data["mask"]["obs"]
        check_obs(data["obs"])
        same(data["obs"]["id"][mask], (ids[:, None] + np.array(view.fields["obs"]))[mask])
        return ids

    def _check_sequences(self, table, view, data):
        burn_in = getattr(view, "burn_in", 0)
        mask = data["mask"]
        ids = data["action"][:, burn_in]
        actions = data["action"][mask]
        for shift in (0, 1):
            obs = {name: value[:, shift:][:, : mask.shape[1]] for name, value in data["obs"].items()}
            check_obs(obs, mask)
            same(obs["id"][mask], actions + shift)
        same(data["reward"][mask], reward_of(actions))
        self._check_ends(data["terminated"][mask], actions)
        self._check_extras(table, data["extras"], mask, actions)
        if not getattr(view, "across_episodes", False):
            offsets = np.arange(mask.shape[1]) - burn_in
            same(actions, (ids[:, None] + offsets)[mask])
            same(mask[:, burn_in:], offsets[burn_in:] < self.steps_from(ids)[:, None])
        return ids
