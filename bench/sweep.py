"""`reduce` over shapes that it was not tuned to, beside the C baseline, to find cliffs.

Run ``python -m bench.sweep``. It takes several minutes.
"""

import math
from collections.abc import Iterator

import mixred_jax as mr
from bench import runnalls_c
from bench.common import duration, on_device, print_machine, print_table, random_arrays, timed

#: Batch shape, components, size, dimension, and the share of slots that are live.
SHAPES = [
    ((1001,), 11, 3, 2, 1.0),
    ((7, 9, 5), 37, 6, 3, 1.0),
    ((333,), 43, 7, 1, 1.0),
    ((5,), 101, 10, 5, 1.0),
    ((67,), 53, 9, 8, 1.0),
    ((67,), 53, 9, 9, 1.0),
    ((19,), 75, 9, 13, 1.0),
    ((19,), 47, 9, 17, 1.0),
    ((3,), 411, 40, 24, 1.0),
    ((4,), 41, 5, 64, 1.0),
    ((3,), 5003, 50, 2, 1.0),
    ((257,), 300, 8, 4, 0.1),
]


def shapes() -> Iterator[list[str]]:
    for batch, n, size, d, live in SHAPES:
        count, used = math.prod(batch), round(n * live)
        arrays = random_arrays(count, n, d, seed=7)
        baseline = timed(runnalls_c.reduce, *(x[:, :used] for x in arrays), size, budget=0.2)[1]
        arrays[0][:, used:] = 0
        mixture = on_device([x.reshape(batch + x.shape[1:]) for x in arrays])
        first, best = timed(mr.reduce, mixture, size, budget=0.3)
        name = f"{n}→{size}, d={d}" + (f", {1 - live:.0%} padding" if live < 1 else "")
        yield [
            name,
            "×".join(map(str, batch)),
            duration(best / count),
            f"{baseline / best:.2f}",
            duration(first),
        ]


if __name__ == "__main__":
    print_machine()
    print_table(["float32", "Batch", "Time", "Times C", "First call"], shapes())
