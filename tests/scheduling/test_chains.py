"""Telling people from machines, and what that gives people in closed loops."""

import pytest
from closed_loops import MIXES, compare, run, trace_of

from outlen.protocols.requests.shape import Shape
from outlen.scheduling.chains import REMEMBERED, Chains, Role
from outlen.simulation.queue.queueing import links_of


def roles(gap, shape=lambda step: {}, answered=True, **sent):
    """The roles of four requests, each sent `gap` seconds after the last one's end."""
    chains, now, found = Chains(), 0.0, []
    for step in range(4):
        link = chains.arrive(str(step), now, "client", Shape(prompt="", **shape(step)), **sent)
        chains.end(link, now + 3, answered=answered)
        now += 3 + gap
        found.append(link.role.name)
    return found


def test_a_client_that_is_called_a_person_never_waits_as_a_link():
    chains = Chains()
    chains.end(chains.arrive("first", 0, "client", Shape(prompt="")), 3)
    link = chains.arrive("second", 3, "client", Shape(prompt=""), declared=Role.person)
    assert (link.follows, link.number) == ("first", 0)


PERSON, JOB = ["person"] * 4, ["person", "person", "job", "job"]


@pytest.mark.parametrize(
    ("gap", "shape", "wanted"),
    [
        (0.9, lambda step: {}, JOB),
        (1.1, lambda step: {}, PERSON),
        (0, lambda step: {"system": str(step)}, PERSON),
        (0, lambda step: {"model": str(step)}, PERSON),
        (0, lambda step: {"max_tokens": step}, PERSON),
        (4.9, lambda step: {"earlier_answers": step, "system": str(step)}, JOB),
        (5.1, lambda step: {"earlier_answers": step}, PERSON),
        (60, lambda step: {"earlier_answers": step, "last_results": 1}, JOB),
        (0, lambda step: {"kind": "completion"}, PERSON),
        (0, lambda step: {"kind": "query"}, PERSON),
        (0, lambda step: {"kind": "title"}, ["background"] * 4),
    ],
)
def test_a_job_is_the_second_link_of_a_chain(gap, shape, wanted):
    assert roles(gap, shape) == wanted


def test_asking_again_after_a_failure_is_no_link():
    assert roles(0, answered=False) == PERSON


def test_the_operators_word_stands():
    assert roles(0, declared=Role.person) == PERSON and roles(60, declared=Role.job) == ["job"] * 4


@pytest.mark.parametrize(
    ("count", "apart_s", "role"), [(8, 0.1, Role.job), (7, 0, Role.person), (20, 0.2, Role.person)]
)
def test_many_requests_at_once_are_a_job_from_the_first(count, apart_s, role):
    chains = Chains()
    links = [chains.arrive("", n * apart_s, "client", Shape(prompt="", max_tokens=n)) for n in range(count)]
    assert {link.role for link in links} == {role}


def test_a_person_amid_a_batchs_links_is_not_taken_for_it():
    chains, shape = Chains(), Shape(prompt="")
    workers = [chains.arrive("", 0, "client", shape) for _ in range(10)]
    for link in workers:
        chains.end(link, 5)
        chains.arrive("", 5, "client", shape)
    assert chains.arrive("", 5.1, "client", shape).role is Role.person


def test_what_is_remembered_is_bounded():
    chains = Chains()
    for number in range(REMEMBERED + 100):
        chains.end(chains.arrive("", number, number, Shape(prompt="")), number)
    assert [len(kept) for kept in vars(chains).values()] == [REMEMBERED] * 3


def test_traces_that_went_direct_show_their_chains():
    asks = run(MIXES["team as one client"], 0, direct=True, hours=0.3)
    links = links_of([trace_of(ask) for ask in asks])
    assert [link.role for link in links] == [ask.link.role for ask in asks]
    assert {link.role for link in links} == set(Role)


@pytest.mark.parametrize(
    ("mix", "hours"),
    [
        ("team", 2),
        ("team as one client", 1),
        ("batch as one client", 0.3),
        ("swapped agent", 1),
        ("editors", 1),
        ("many workers", 0.1),
    ],
)
def test_people_wait_no_longer_than_direct_and_jobs_little_longer(mix, hours):
    found = compare(MIXES[mix], range(100, 102), hours)
    assert [each for each in found if not each.kept] == []
    if mix in ("team", "many workers"):
        assert found[0].served < 0.75 * found[0].direct
