"""The queue against results from queueing theory."""

import math

import numpy as np
import pytest
from scipy import stats

from outlen.scheduling.policy import ARRIVAL_ORDER, Policy
from outlen.simulation.records import mean_over_seeds, ratio_over_seeds
from support.waits import waits

COUNT = 100_000
TIMES, SHARES = np.array([1.0, 3.0, 10.0]), np.array([0.6, 0.3, 0.1])
RATE = 0.7 / (SHARES @ TIMES)
RESIDUAL = RATE * (SHARES @ TIMES**2) / 2


@pytest.fixture
def traffic():
    rng = np.random.default_rng(0)
    return rng.exponential(1 / RATE, COUNT).cumsum(), rng.choice(TIMES, COUNT, p=SHARES)


def test_first_come_first_served_meets_pollaczek_khinchine(traffic):
    assert waits(*traffic, traffic[1], 1, ARRIVAL_ORDER).mean() == pytest.approx(RESIDUAL / (1 - 0.7), rel=0.04)


def test_shortest_first_meets_the_non_preemptive_priority_formula(traffic):
    arrivals, service = traffic
    found = waits(arrivals, service, service, 1, Policy(0, math.inf))
    idle = 1 - np.cumsum([0, *(RATE * SHARES * TIMES)])
    assert [found[service == time].mean() for time in TIMES] == pytest.approx(
        RESIDUAL / (idle[:-1] * idle[1:]), rel=0.05
    )


def test_ageing_meets_the_conservation_law_and_shortens_the_longest_wait(traffic):
    arrivals, service = (column[:20_000] for column in traffic)
    fcfs, pure, aged = (
        waits(arrivals, service, key, 1, Policy(ageing, math.inf))
        for key, ageing in [(0 * service, 0), (service, 0), (service, 0.3)]
    )
    assert aged @ service == pytest.approx(fcfs @ service)  # no order changes the work-weighted wait
    assert pure.mean() < aged.mean() < fcfs.mean()
    assert aged.max() < pure.max()


def test_two_slots_meet_erlang_c_when_shared_and_the_e2_m_1_formula_when_dealt_in_turn():
    rng, load = np.random.default_rng(0), 0.6
    requests = rng.exponential(1 / (2 * load), COUNT).cumsum(), rng.exponential(1, COUNT), np.zeros(COUNT)
    assert waits(*requests, slots=2).mean() == pytest.approx(load**2 / (1 - load**2), rel=0.05)
    root = (1 + 4 * load - np.sqrt(1 + 8 * load)) / 2
    assert waits(*(column[::2] for column in requests)).mean() == pytest.approx(root / (1 - root), rel=0.05)


def test_the_first_of_a_burst_takes_the_free_slot():
    service = np.array([5.0, 3, 1, 2])
    assert waits(np.zeros(4), service, service).tolist() == [0, 8, 5, 6]


@pytest.mark.parametrize("seeds", [2, 3, 5, 9, 20, 200])
def test_intervals_are_students(seeds):
    values = np.random.default_rng(0).normal(size=seeds)
    mean, (_, high) = mean_over_seeds(values)
    assert high - mean == pytest.approx(stats.t.ppf(0.975, seeds - 1) * stats.sem(values), rel=0.01)


def test_a_ratio_is_paired_by_seed():
    bottom = np.array([1.0, 10, 100])
    assert ratio_over_seeds(bottom / 2, bottom) == (0.5, [0.5, 0.5])
    assert ratio_over_seeds(bottom, 0 * bottom) == (None, None)
