"""Seeded damage to bytes, text and nested values."""

import copy

EDGES = [
    0,
    1,
    2,
    3,
    7,
    8,
    63,
    64,
    65,
    255,
    256,
    0xFFFF,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**62,
    2**63 - 1,
    2**63,
    2**64 - 1,
]
JUNK = [
    None,
    True,
    1.5,
    "",
    "x",
    "\0",
    "é\udcff",
    b"",
    b"x" * 64,
    (),
    [],
    {},
    [[]],
    (1, 2),
    {"x": 1},
    {1},
    -1,
    -(2**63),
]


def spliced(rng, data, words=()):
    """Bytes or text with a few spans cut, repeated, moved, or replaced by one of `words`."""
    for _ in range(rng.randint(1, 4)):
        start, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 2, 8, len(data)])
        pieces = [data[:0], data[start:end][:64] * rng.choice([2, 3, 60]), data[other : other + 16]]
        data = data[:start] + rng.choice(words if words and rng.random() < 0.6 else pieces) + data[end:]
    return data


def overwritten(rng, data, places):
    """Bytes with a few aligned fields set to telling numbers. Most lie in `places`, a list of ranges."""
    result = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        width = rng.choice([1, 2, 4, 8])
        at = rng.choice(rng.choice([*places, range(len(data))])) // width * width
        old = int.from_bytes(data[at : at + width], "little")
        value = rng.choice([rng.choice(EDGES), old + rng.randint(-9, 9), len(data) - rng.randint(0, 70)])
        result[at : at + width] = (value % 256**width).to_bytes(width, "little")
    return bytes(result)


def altered(rng, value):
    """A copy of nested tuples, lists and dicts with one part dropped, repeated or changed."""
    if isinstance(value, dict | list | tuple) and value and rng.random() < 0.95:
        items = list(value.items() if isinstance(value, dict) else value)
        at, chance = rng.randrange(len(items)), rng.random()
        if chance < 0.1:
            items[at : at + 1] = [items[at]] * rng.choice([0, 2, 70])
        elif isinstance(value, dict):
            key, item = items[at]
            items[at] = (rng.choice(["", "x", 1, None]), item) if chance < 0.15 else (key, altered(rng, item))
        else:
            items[at] = altered(rng, items[at])
        return type(value)(items)
    if rng.random() < 0.3:
        return copy.deepcopy(rng.choice(JUNK))
    if isinstance(value, str | bytes):
        return spliced(rng, value)
    return rng.choice([*EDGES, value + rng.randint(-9, 9)] if isinstance(value, int) else EDGES)
