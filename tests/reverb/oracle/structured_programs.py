"""Patterns, conditions and `StructuredWriter`."""

import copy
import pickle
import random

import numpy as np

from tests.reverb.oracle.support import digest, drain, outcome, refusal, serving

_STEP = {"flag": None, "value": None}


def _written(reverb, client, pattern, conditions, lengths, clear_buffers=True):
    writer = client.structured_writer([reverb.structured.create_config(pattern, "q", conditions)])
    for episode, length in enumerate(lengths):
        for index in range(length):
            writer.append({"flag": index % 3 == 0, "value": 10 * episode + index})
        writer.end_episode(clear_buffers)
    return [item[0].tolist() for item in drain(client)]


def conditions(reverb):
    c, step = reverb.structured.Condition, reverb.structured.create_reference_step(_STEP)
    cases = {
        "lt": [c.step_index() < 2],
        "le": [c.step_index() <= 2],
        "gt": [c.step_index() > 2],
        "ne": [c.step_index() != 1],
        "mod": [c.step_index() % 2 == 1],
        "not mod": [c.step_index() % 3 != 0],
        "since": [c.steps_since_applied() >= 3],
        "end": [c.is_end_episode()],
        "end and long": [c.is_end_episode(), c.step_index() >= 4],
        "bool": [c.data(_STEP)["flag"] == 1],
        "int": [c.data(_STEP)["value"] >= 12],
    }
    with serving(reverb) as client:
        return {name: _written(reverb, client, step["value"][-1], case, (4, 5, 1)) for name, case in cases.items()}


def patterns(reverb):
    value = reverb.structured.create_reference_step(_STEP)["value"]
    with serving(reverb) as client:
        return [
            _written(reverb, client, pattern, [], (4, 3), clear)
            for pattern in (value[-2], value[-3:], value[-3:-1], value[-3::2])
            for clear in (True, False)
        ]


def partial_steps_apply_once(reverb):
    step = reverb.structured.create_reference_step([None, None])
    config = reverb.structured.create_config([step[0][-2:], step[1][-2]], "q")
    with serving(reverb) as client:
        writer = client.structured_writer([config])
        states = []
        for index in range(3):
            for data, partial in (([index, None], True), ([None, -index], False)):
                writer.append(data, partial_step=partial)
                writer.flush()
                states.append([writer.step_is_open, drain(client)])
        writer.append([3, None], partial_step=True)
        writer.end_episode()
        return [states, writer.step_is_open, drain(client)]


def priorities(reverb):
    s = reverb.structured
    pattern = s.pattern_from_transform(_STEP, lambda step: {"errors": step["value"][-2:]})
    rules = [s.constant_priority_fn(2.5), s.td_error(0.75, _STEP, lambda step: step["value"])]
    with serving(reverb) as client:
        writer = client.structured_writer([s.create_config(pattern, "q", priority=rule) for rule in rules])
        for error in (1.0, -3.0, 0.5):
            writer.append({"flag": None, "value": error})
        writer.flush()
        return [steps[0].info.priority for steps in client.sample("q", 4)]


def configs_are_messages(reverb):
    s = reverb.structured
    step = s.create_reference_step(_STEP)
    config = s.create_config(
        {"x": (step["value"][-4:-1:2], step["flag"][-1])}, "q", [s.Condition.step_index() % 4 != 1]
    )
    parts = [*s.unpack_pattern(config)["x"], *config.conditions, config.priority]
    copies = [
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
        s.Config.FromString(config.SerializeToString()),
    ]
    return [[part.SerializeToString().hex() for part in parts], [each == config for each in copies]]


def refused_configs_and_steps(reverb):
    s = reverb.structured
    value = s.create_reference_step(_STEP)["value"]
    with serving(reverb) as client:
        configs = [s.create_config(leaf, "q") for leaf in (value[0], value[1], value[:], value[-1:-2], value[-3::-1])]
        configs += [s.create_config(value[-1], ""), s.create_config([], "q")]
        writer = client.structured_writer([s.create_config(value[-1], "q")])
        writer.append({"flag": 0, "value": 1})
        return [
            [refusal(client.structured_writer, [config]) for config in configs],
            refusal(lambda: value["a"]),
            refusal(writer.append, {"value": 1}),
            refusal(writer.append, {"flag": 0, "value": 1.0}),
            refusal(writer.append, {"flag": "unused, so unchecked", "value": 2}),
            refusal(writer.flush, -1),
            refusal(writer.flush),
        ]


def inferred_signatures(reverb):
    s = reverb.structured
    spec = {"a": np.zeros((2, 3), np.float32), "b": np.zeros((), np.int8), "c": np.zeros(4, np.float32)}
    a, b, c = s.create_reference_step(spec).values()

    def infer(*patterns, tables="tt"):
        signature = s.infer_signature([s.create_config(p, t) for p, t in zip(patterns, tables, strict=False)], spec)
        return [[list(leaf.shape), str(np.dtype(getattr(leaf.dtype, "name", leaf.dtype)))] for leaf in signature]

    return [
        infer([a[-1], a[-4::2], b[-3:-1]]),
        infer([a[-2:], b[-1]], [a[-3:], b[-2]]),
        outcome(infer),
        outcome(infer, [a[-1]], [a[-1]], tables="tu"),
        outcome(infer, [a[-1]], [a[-1], b[-1]]),
        outcome(infer, [a[-1]], [b[-1]]),
        outcome(infer, [a[-1]], [c[-1]]),
    ]


def random_rules(reverb):
    s = reverb.structured
    step, c = s.create_reference_step([None] * 3), s.Condition
    results = []
    with serving(reverb) as client:
        for seed in range(12):
            rng = random.Random(seed)
            tests = [
                c.step_index() % 2 == 0,
                c.steps_since_applied() > 1,
                c.is_end_episode(),
                c.data([0] * 3)[0] % 3 != 1,
            ]
            picks = [-1, -2, np.s_[-2:], np.s_[-3:-1]]  # no stride: Reverb may read neighbouring steps instead
            configs = [
                s.create_config(
                    [rng.choice(step)[rng.choice(picks)] for _ in range(2)], "q", rng.sample(tests, rng.randrange(3))
                )
                for _ in range(3)
            ]
            writer, free = client.structured_writer(configs), {0, 1, 2}
            for tick in range(60):
                given = {column for column in sorted(free) if rng.random() < 0.75}
                partial = rng.random() < 0.3
                writer.append([tick if column in given else None for column in range(3)], partial_step=partial)
                free = free - given if partial else {0, 1, 2}
                if not partial and rng.random() < 0.12:
                    writer.end_episode(clear_buffers=rng.random() < 0.7)
            writer.flush()
            results.append(digest(drain(client)))
    return results
