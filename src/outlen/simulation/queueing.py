"""Run requests through the queue policy, and average results over seeds."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from outlen.evaluation.metrics import Floats
from outlen.scheduling.policy import Queue

Interval = list[float] | None

# Student's t at 97.5% by degrees of freedom. It is near linear in 1/df, and SciPy is not in the base install.
_T = {math.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


def waits(arrivals: Floats, service: Floats, expected: Floats, slots: int = 1, ageing: float = 0.0) -> Floats:
    """Each request's seconds in the queue. `arrivals` is sorted, and a started request is never interrupted.

    As in `serve`, a request that finds a free slot takes it, even if a shorter one arrives an instant later.
    """
    arrive, needs, ranks = arrivals.tolist(), service.tolist(), expected.tolist()
    started = list(arrive)
    free = [-math.inf] * min(slots, len(arrive))  # a heap: when each slot finishes its request
    queue: Queue[int] = Queue(ageing)
    waiting = 0
    for request, now in enumerate([*arrive, math.inf]):
        while waiting and free[0] <= now:
            chosen = queue.pop()
            assert chosen is not None
            waiting -= 1
            started[chosen] = free[0]
            heapq.heapreplace(free, free[0] + needs[chosen])
        if request == len(arrive):
            break
        if free[0] <= now:
            heapq.heapreplace(free, now + needs[request])
        else:
            queue.push(request, ranks[request], now)
            waiting += 1
    return np.asarray(started - arrivals)


def separate_waits(
    arrivals: Floats, service: Floats, expected: Floats, queues: int, slots: int, ageing: float
) -> Floats:
    """Like `waits`, but requests are dealt in turn to several queues, each with `slots` slots of its own."""
    result = np.empty(len(arrivals))
    for first in range(min(queues, len(arrivals))):
        own = slice(first, None, queues)
        result[own] = waits(arrivals[own], service[own], expected[own], slots, ageing)
    return result


def mean_over_seeds(values: Sequence[float] | Floats) -> tuple[float, Interval]:
    """The mean and its 95% interval. One seed gives no interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None
    t = np.interp(1 / (len(values) - 1), [1 / df for df in _T], list(_T.values()))
    half = float(t * np.std(values, ddof=1) / math.sqrt(len(values)))
    return mean, [mean - half, mean + half]


def ratio_over_seeds(top: Floats, bottom: Floats) -> tuple[float | None, Interval]:
    """The ratio of two means, paired by seed, and its 95% interval. None unless the bottom is positive."""
    if not len(bottom) or bottom.mean() <= 1e-9:
        return None, None
    ratio = top.mean() / bottom.mean()
    return mean_over_seeds(ratio + (top - ratio * bottom) / bottom.mean())
