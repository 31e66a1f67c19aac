"""The order, the bound, clients and priorities, in virtual time."""

import math

import numpy as np
import pytest
from virtual import Ask, Deployment

from outlen.protocols.requests.shape import Shape
from outlen.scheduling.policy import ARRIVAL_ORDER, Entry, Policy, Priority, Queue
from support.waits import waits

UNBOUNDED = Policy(ageing=0.03, max_overtake_s=math.inf)


def flood(policy=Policy(), *, predicted=None, **person):  # noqa: B008
    """The wait of a question of 7 s that comes while other people's requests of 0.7 s never let up."""
    others = [Ask(max(number - 3, 0) * 0.7, 0.7, client=number, predicted=predicted) for number in range(400)]
    Deployment(policy, slots=1).run([*others, question := Ask(5, 7, **person)])
    return question.wait


def steady(seed, count=4000):
    rng = np.random.default_rng(seed)
    expected = rng.lognormal(1.5, 0.9, count)
    return rng.exponential(expected.mean() / 0.8, count).cumsum(), expected, rng


def test_a_flood_overtakes_by_twenty_seconds_and_the_wait_in_arrival_order():
    direct = flood(ARRIVAL_ORDER)
    assert flood(UNBOUNDED) > 200
    assert 20 < flood() <= 2 * direct + 20 + 1
    assert 5 < flood(Policy(max_overtake_s=5)) <= 2 * direct + 5 + 1


def test_wrong_predictions_do_not_loosen_the_bound():
    assert flood(predicted=0.01) <= flood() + 1
    assert flood(predicted=6) <= flood() + 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slots", [1, 3])
def test_no_wait_passes_the_bound_when_lengths_are_known(seed, slots):
    _, service, rng = steady(seed, 2000)
    arrivals = (1.01 + rng.exponential(service.mean() * 4 / slots / 0.9 - 1.01, 2000)).cumsum()  # none together
    direct, found, free = (
        waits(arrivals, 4 * service, 4 * service, slots, p) for p in (ARRIVAL_ORDER, Policy(), UNBOUNDED)
    )
    if slots == 1:
        assert (found <= 2 * direct + 20).all()
    # With several slots, the order also changes when each of them comes free.
    assert (found > 2 * direct + 20).mean() < (free > 2 * direct + 20).mean() / 2


def queued(*jobs):
    queue = Queue(Policy(ageing=0, max_overtake_s=20))
    for job in jobs:
        queue.add(job)
    return queue


@pytest.mark.parametrize(
    ("slots", "cost_s", "overtakes"), [(1, 19, True), (1, 21, False), (4, 79, True), (4, 81, False)]
)
def test_later_work_may_overtake_by_the_bound_on_each_slot(slots, cost_s, overtakes):
    older, later = Entry(0, cost_s=1000), Entry(5, cost_s=cost_s)
    assert queued(older, later).choose([older, later], slots) is (later if overtakes else older)


@pytest.mark.parametrize(("earlier_running", "allowance_s"), [(2, 30), (1, 10)])
def test_a_wait_is_arrival_orders_own_only_while_earlier_requests_fill_every_slot(earlier_running, allowance_s):
    running = [Entry(0 if number < earlier_running else 8) for number in range(2)]
    waiting = Entry(5)
    queue = queued(*running, waiting)
    for job in running:
        queue.start(job, now=8)
    queue.end(running[0], now=15, rivals=[waiting], slots=2)
    assert waiting.allowance_s == allowance_s


def test_the_bound_keeps_most_of_the_saving_in_steady_chat():
    arrivals, expected, rng = steady(0, 10_000)
    service = expected * rng.lognormal(-0.125, 0.5, len(expected))
    direct, free, bound = (
        waits(arrivals, service, expected, 1, p).mean() for p in (ARRIVAL_ORDER, UNBOUNDED, Policy())
    )
    assert direct - bound >= 0.8 * (direct - free) > 0


def test_a_burst_stays_sorted_however_long_it_takes():
    service = np.array([30.0, 1] * 50)
    order = np.argsort(np.arange(100) / 100 + waits(np.arange(100) / 100, service, service))
    assert order.tolist() == [0, *range(1, 100, 2), *range(2, 100, 2)]


@pytest.mark.parametrize("workers", [2, 4, 40])
def test_a_person_goes_before_a_batch_even_as_the_same_client(workers):
    deployment, question = Deployment(slots=1), Ask(10, 7, shape=Shape(prompt="", system="Be kind."))
    for _ in range(workers):
        deployment.worker(80 // workers, 0.7)
    deployment.run([question])
    assert question.wait <= 0.7


def test_a_batch_that_has_only_just_begun_does_not_pass_a_person():
    deployment, question = Deployment(slots=1), Ask(0.5, 7, client="person")
    for _ in range(4):
        deployment.worker(5, 0.7)
    deployment.run([question])
    assert question.started == pytest.approx(0.01 + 4 * 0.7)


def test_people_pass_a_dumped_batch_for_as_long_as_it_lasts():
    batch = [Ask(0, 0.5 + number % 3) for number in range(400)]
    people = [Ask(at, 10, client=at) for at in range(3, 500, 30)]
    Deployment(slots=1).run(batch + people)
    assert max(each.wait for each in people) <= 2.5


def beside_a_busy_person(direct=False, **batch):
    """The seconds that twenty workers take, and the waits of a person who asks again 30 s after each answer."""
    deployment = Deployment(slots=1, direct=direct)
    for _ in range(20):
        deployment.worker(50, 2, client="batch", **batch)
    turns = (Shape(prompt="", earlier_answers=turn) for turn in range(80))
    deployment.spawn(Ask(deployment.now + 30, 10, client="person", shape=shape) for shape in turns)
    asks = deployment.run().asks
    ended = max(each.ended for each in asks if each.client == "batch")
    return ended, [each.wait for each in asks if each.client == "person" and 100 < each.at < ended]


def test_a_person_goes_first_only_while_jobs_lose_under_a_tenth():
    (direct_s, direct_waits), (served_s, served_waits) = beside_a_busy_person(direct=True), beside_a_busy_person()
    assert 1.04 * direct_s < served_s < 1.1 * direct_s
    assert np.mean(served_waits) < 0.6 * np.mean(direct_waits) and max(served_waits) < max(direct_waits) + 1


def test_a_job_of_low_priority_yields_to_people_whatever_it_loses():
    seconds, person_waits = beside_a_busy_person(priority=Priority.low)
    assert max(person_waits) <= 2 and seconds > 1.1 * beside_a_busy_person(direct=True)[0]


def test_a_completion_passes_no_chat():
    asks = [Ask(0, 5), Ask(1, 9), Ask(3, 0.3, shape=Shape(prompt="", kind="completion"))]
    Deployment(slots=1).run(asks)
    assert [each.started for each in asks] == [0, 5, 14]


def test_in_a_crowd_sorting_does_not_lengthen_the_longest_waits():
    def longest(direct):
        deployment = Deployment(slots=1, direct=direct)
        for person in range(10):
            lengths = enumerate(np.random.default_rng(person).lognormal(1.5, 0.8, 120))
            turns = ((seconds, Shape(prompt="", earlier_answers=turn)) for turn, seconds in lengths)
            deployment.spawn(asking(deployment, person, turns))
        return np.percentile([each.wait for each in deployment.run().asks], 95)

    def asking(deployment, person, turns):
        return (Ask(deployment.now + 20, seconds, client=person, shape=shape) for seconds, shape in turns)

    assert longest(direct=False) < 1.1 * longest(direct=True)


def test_a_person_loses_little_to_a_flood_that_is_not_yet_known_for_a_job():
    def wait(direct):
        deployment = Deployment(setup_s=0.1, direct=direct)
        for _ in range(4):
            deployment.worker(5, 0.5, predicted=1)
        deployment.run([person := Ask(2, 20, client="person")])
        return person.wait

    assert wait(direct=False) <= 1.1 * wait(direct=True) + 0.2


def test_chains_take_turns_whatever_their_lengths():
    deployment = Deployment(slots=1)
    for client, seconds in enumerate((1, 1, 5)):
        deployment.worker(20, seconds, client=client)
    assert max(each.wait for each in deployment.run().asks[9:]) <= 6


def test_a_title_goes_before_a_long_chat_but_after_a_short_one():
    title = Ask(2, 1, shape=Shape(prompt="", kind="title"))
    asks = [Ask(0, 5), Ask(1.5, 9), title, Ask(3.5, 2)]
    Deployment(slots=1).run(asks)
    assert [each.started for each in asks] == [0, 8, 7, 5]


def test_low_yields_to_all_but_is_served_in_the_end():
    assert 100 < flood(client="person", priority=Priority.low) < 130


def test_high_goes_first():
    asks = [Ask(0, 5), Ask(1, 1, client="a"), Ask(3, 9, client="b", priority=Priority.high)]
    Deployment(slots=1).run(asks)
    assert [each.started for each in asks] == [0, 14, 5]


@pytest.mark.parametrize("fields", [{"ageing": -1}, {"ageing": math.inf}, {"max_overtake_s": math.nan}])
def test_impossible_settings_are_refused(fields):
    with pytest.raises(ValueError, match="ageing"):
        Policy(**fields)
