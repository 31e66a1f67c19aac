import math
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlen.scheduling.policy import Queue


@given(st.lists(st.tuples(st.sampled_from("++-x"), st.integers(0, 7), st.integers(0, 9), st.sampled_from("abc"))))
def test_it_agrees_with_ranking_everything_afresh(steps):
    queue, plain = Queue(ageing=0.5), {}
    for now, (action, item, expected, llm) in enumerate(steps):
        if action == "+" and item not in plain:
            queue.push(item, expected, now, llm)
            plain[item] = (expected, now, llm)
        elif action == "x":
            assert queue.remove(item) == (plain.pop(item, None) is not None)
        elif action == "-":
            swap = {"a": 3, "b": 3, "c": math.inf, llm: 0}
            ranks = [(e + swap[own] - 0.5 * (now - at), at, key) for key, (e, at, own) in plain.items()]
            best = min(rank for rank in [*ranks, (1e9, 0, None)])[2]
            assert queue.peek(swap.get) == queue.pop(swap.get) == best
            plain.pop(best, None)
        assert (list(queue), len(queue), item in queue) == (list(plain), len(plain), item in plain)


def test_a_stream_of_short_requests_overtakes_a_long_one_only_for_a_bounded_time():
    queue = Queue()
    queue.push("long", 30, now=0)
    for now in range(100_000):
        queue.push(now, 1, now)
        if queue.pop() == "long":
            break
    assert now == pytest.approx(29 / queue.ageing, abs=1)


def test_the_default_keeps_a_burst_sorted():
    queue = Queue()
    for number in range(100):
        queue.push(number, 30 if number % 2 else 3, now=number / 10)
    assert [queue.pop() % 2 for _ in range(100)] == [0] * 50 + [1] * 50


def test_removed_items_are_let_go_even_if_nothing_is_popped():
    class Request:
        pass

    queue, alive = Queue(), weakref.WeakSet()
    queue.push("first", 0, 0)
    for now in range(1000):
        alive.add(request := Request())
        queue.push(request, 5, now)
        queue.remove(request)
    assert len(alive) <= 2


def test_what_would_corrupt_the_order_is_refused():
    queue = Queue()
    queue.push("a", 1, 0)
    for call in (lambda: Queue(-1), lambda: queue.push("b", math.nan, 0), lambda: queue.push("a", 1, 0)):
        with pytest.raises(ValueError):
            call()
    assert list(queue) == ["a"]
