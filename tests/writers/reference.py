"""A plain, slow twin of the env writer: a list of episodes for each env, cut into items at the end."""

from dataclasses import dataclass, field

import numpy as np

import replay_core as rc


@dataclass
class Episode:
    obs: list  # dicts of arrays; one more than there are steps
    steps: list = field(default_factory=list)
    ended: bool = False  # by the env; otherwise it is cut short


class Recorder:
    """Is told what really happened in each env, with no autoreset convention in between."""

    def __init__(self, num_envs):
        self.envs = [[] for _ in range(num_envs)]

    def begin(self, env, obs):
        self.envs[env].append(Episode([obs]))

    def step(self, env, action, obs, reward, terminated, truncated, extras=None):
        episode = self.envs[env][-1]
        assert not episode.ended
        step = {"action": action, "reward": np.float32(reward), "terminated": terminated, "truncated": truncated}
        episode.steps.append(step if extras is None else {**step, "extras": extras})
        episode.obs.append(obs)
        episode.ended = bool(terminated or truncated)

    def items(self, kind):
        """For each env, its items in order, as flat dicts."""
        make = {rc.Transitions: _transitions, rc.Sequences: _sequences, rc.Episodes: _episodes}[type(kind)]
        return [list(make(kind, [_slots(kind, each) for each in env if each.steps])) for env in self.envs]


def flat(value, path=""):
    if isinstance(value, (dict, tuple)):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, each in pairs for name, leaf in flat(each, f"{path}/{key}".lstrip("/")).items()}
    array = np.asarray(value)
    return {path: array.astype(object) if array.dtype.kind == "U" else array}


def zero(array):
    return np.full(array.shape, "", object) if array.dtype == object else np.zeros_like(array)


def observation(kind, episode, time):
    result = flat(episode.obs[time], "obs")
    for name in result:
        depth = kind.frame_stack.get(name[4:]) if isinstance(kind.frame_stack, dict) else kind.frame_stack
        if depth and not kind.stacked:
            times = range(time - depth + 1, time + 1)
            frames = [flat(episode.obs[max(t, 0)], "obs")[name] for t in times]
            blank = kind.stack_padding == "zeros"
            result[name] = np.stack([zero(each) if t < 0 and blank else each for t, each in zip(times, frames)])
    return result


def _slots(kind, episode):
    """An observation, the step taken from it (None after the last), and whether the episode was cut short there."""
    count = len(episode.steps)
    steps = [flat({**step, "mask": True, "first": time == 0}) for time, step in enumerate(episode.steps)] + [None]
    return [(observation(kind, episode, t), steps[t], t == count - 1 and not episode.ended) for t in range(count + 1)]


def _transitions(kind, episodes):
    for slots in episodes:
        for start in range(len(slots) - 1):
            end = min(start + kind.n_step, len(slots) - 1)
            (obs, step, _), (_, last, cut) = slots[start], slots[end - 1]
            reward = sum(kind.gamma**i * float(slots[start + i][1]["reward"]) for i in range(end - start))
            yield {
                **obs,
                **{name: value for name, value in step.items() if name not in ("mask", "first")},
                **{"next_" + name: value for name, value in slots[end][0].items()},
                "reward": np.float32(reward),
                "discount": np.float32(0 if last["terminated"] else kind.gamma ** (end - start)),
                "terminated": last["terminated"],
                "truncated": last["truncated"] | (cut and end - start < kind.n_step),  # full ones were made before
            }


def _window(slots, start, stop, first_only=(), across=False):
    no_obs, no_step = ({name: zero(value) for name, value in part.items()} for part in slots[0][:2])
    rows = []
    for time in range(start, stop + 1):
        obs, step, cut = slots[time] if 0 <= time < len(slots) else (no_obs, None, False)
        step = {**step, "truncated": step["truncated"] | (cut and stop > time + 1)} if step else no_step
        rows.append({**obs, **step})
    item = {}
    for name in rows[0]:
        if name in first_only:
            item[name] = rows[max(-start, 0)][name]
        elif name != "first" or across:
            item[name] = np.stack([np.asarray(row[name]) for row in (rows if name in no_obs else rows[:-1])])
    return item


def _sequences(kind, episodes):
    runs = [[slot for slots in episodes for slot in slots]] if kind.across_episodes and episodes else episodes
    for slots in runs:
        start, covered, last = 0, 0, len(slots) - 1
        while start + kind.length <= last or (kind.pad and max(start, covered) < last):
            yield _window(slots, start - kind.burn_in, start + kind.length, kind.first_only, kind.across_episodes)
            start, covered = start + kind.stride, start + kind.length


def _episodes(kind, episodes):
    for slots in episodes:
        item = _window(slots, 0, len(slots) - 1)
        item["truncated"][-1] |= slots[-2][2]
        yield item


def stored(client, table):
    """The table's items, oldest first, as flat dicts."""
    keys = client.keys(table)
    return [flat(item) for item in client.get_items(table, keys).data] if len(keys) else []


def fingerprint(item):
    """Equal for items that are equal in names, dtypes, shapes and values."""
    return tuple(
        (name, array.dtype.str, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes())
        for name, array in sorted((name, np.asarray(value)) for name, value in item.items())
    )


def assert_same_items(got, by_env):
    """The envs' items are interleaved in any way, but each env's are in order."""
    expected = [item for items in by_env for item in items]
    assert len(got) == len(expected) > 0
    left = [list(map(fingerprint, reversed(items))) for items in by_env]
    prints = list(map(fingerprint, got))
    assert sorted(prints) == sorted(each for items in left for each in items)
    if len(set(prints)) == len(prints):
        for each in prints:
            next(items for items in left if items and items[-1] == each).pop()
