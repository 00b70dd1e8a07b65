"""Seeded damage to bytes and to JSON."""

import json
import struct

ODD_VALUES = [-1, 0, 1, 2, 255, 2**31, 2**63, 10**30, 1.5, float("nan"), None, True, "", "../x", [], {}, [[]]]


def mangle_json(value, rng):
    if isinstance(value, (dict, list)) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mangle_json(value[key], rng)
        return value
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mangle_json(json.loads(value), rng))
    return value + rng.choice([-8, -1, 1, 4]) if type(value) is int and rng.random() < 0.6 else rng.choice(ODD_VALUES)


def mangle_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) - 4)
        if rng.random() < 0.5:
            data[at] ^= 1 << rng.randrange(8)
        else:
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<i", rng.choice([-1, 0, 1, 2, 9, 40, 2**20, 2**31 - 1]))
    return bytes(data)
