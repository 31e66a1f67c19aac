"""The queue and the rates, without a network or a clock."""

import asyncio
import math
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
from aiohttp import web

from outlen.backends.replies import Reply
from outlen.proxy import replicas
from outlen.proxy.admission import Admission, Ticket
from outlen.proxy.call import Call
from outlen.proxy.forward import Proxy
from outlen.proxy.guard import host_guard
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.predicting import Predicting
from outlen.proxy.replicas import Pool, Replica
from outlen.proxy.scheduler import Scheduler
from outlen.request.protocols import OLLAMA_CHAT, OPENAI_CHAT
from outlen.scheduling.policy import DEFAULT_AGEING
from outlen.scheduling.rates import MAX_LLMS, Rates, Speed
from support.proxy import Backend, Pending, chat

NOTICES = Notices(print, print)


def ticket(tokens, llm="a", arrived=0.0):
    return Ticket(llm, 0, tokens, arrived)


def finished(protocol=OLLAMA_CHAT, stream=True, first_output=None, ended=1.0, status="ok", **reply):
    times = {"sent": 0.0, "first_output": first_output, "ended": ended}
    return Call(protocol, streamed=stream, reply=Reply(status, **reply), **times)


def served(tickets, replica=None, ageing=DEFAULT_AGEING, rates=None, meanwhile=None):
    """The order in which one slot serves tickets that all wait behind a request for the LLM "a"."""

    async def main():
        pool = Pool([replica or Replica("http://127.0.0.1", loaded={"a"})], NOTICES)
        admission, order, holder = Admission(pool, rates or Rates(), slots=1, ageing=ageing), [], ticket(1)

        async def use(each):
            await admission.acquire(each)
            order.append(each)
            admission.release(each)

        await admission.acquire(holder)
        tasks = [asyncio.create_task(use(each)) for each in tickets]
        await asyncio.sleep(0)
        if meanwhile:
            meanwhile(tasks)
        admission.release(holder)
        await asyncio.gather(*tasks, return_exceptions=True)
        assert (len(admission), pool.replicas[0].active, pool.replicas[0].loading) == (0, 0, 0)
        await pool.close()
        return [tickets.index(each) for each in order]

    return asyncio.run(main())


def test_ageing_bounds_the_wait_of_a_long_request():
    limit = Speed().seconds(0, 3000) / DEFAULT_AGEING
    assert served([ticket(3000), ticket(1, arrived=limit * 0.9), ticket(1, arrived=limit)]) == [1, 0, 2]


def test_a_burst_stays_sorted_however_long_it_has_waited():
    burst = [ticket(1000 if number % 2 == 0 else 50, arrived=number / 100) for number in range(100)]
    assert served(burst) == [*range(1, 100, 2), *range(0, 100, 2)]


@pytest.mark.parametrize("seed", range(20))
def test_reordering_never_swaps_models_more_than_arrival_order(seed):
    def swaps(llms):
        return sum(one != other for one, other in pairwise(["a", *llms]))

    rng = random.Random(seed)
    runs = [llm for _ in range(rng.randint(2, 6)) for llm in [rng.choice("abc")] * rng.randint(1, 12)]
    tickets = [ticket(rng.choice([10, 500, 1000, 4000]), llm, number) for number, llm in enumerate(runs)]
    order = served(tickets)
    assert sorted(order) == list(range(len(runs)))
    assert swaps(runs[index] for index in order) <= swaps(runs)


def test_a_load_is_paid_only_when_it_is_worth_it():
    assert served([ticket(10, "b"), ticket(100), ticket(20, "b"), ticket(3000)]) == [1, 0, 2, 3]


@pytest.mark.parametrize("fields", [{"swaps": False}, {"server": "ollama", "loaded": {"a", "b"}}])
def test_no_load_is_charged_where_none_is_needed(fields):
    tickets = [ticket(40), ticket(30, "b"), ticket(20), ticket(10, "b")]
    assert served(tickets, Replica("http://127.0.0.1", **fields)) == [3, 2, 1, 0]


def test_the_queue_is_ranked_again_when_speeds_are_learnt():
    rates = Rates()

    def learn(_):
        rates.learn("a", finished(output_tokens=1000, generation_ms=100_000).timing(0), swapped=False)
        rates.learn("b", finished(output_tokens=1000, generation_ms=1000).timing(0), swapped=False)

    replica = Replica("http://127.0.0.1", loaded={"a", "b"})
    assert served([ticket(100), ticket(500, "b")], replica, rates=rates, meanwhile=learn) == [1, 0]


def test_a_client_that_leaves_as_its_turn_comes_does_not_take_the_slot():
    assert served([ticket(1), ticket(2)], meanwhile=lambda tasks: tasks[0].cancel()) == [1]


@pytest.mark.parametrize(("loaded", "wanted"), [(["a", "b"], "110"), (["", "b"], "101")])
def test_a_request_goes_to_the_replica_that_has_its_model_or_to_an_idle_empty_one(loaded, wanted):
    async def main():
        pool = Pool([Replica(f"http://127.0.0.1/{n}", loaded=set(llms)) for n, llms in enumerate(loaded)], NOTICES)
        admission = Admission(pool, Rates(), slots=2, ageing=0)
        chosen = [(await admission.acquire(ticket(1, llm))).url[-1] for llm in "bba"]
        await pool.close()
        return chosen

    assert asyncio.run(main()) == list(wanted)


@pytest.mark.parametrize(
    "call",
    [
        finished(output_tokens=500, prompt_tokens=2000, prefill_ms=1000, generation_ms=5000),
        finished(OPENAI_CHAT, first_output=1.0, ended=6.0, output_tokens=500, prompt_tokens=2000),
    ],
)
def test_rates_come_from_the_servers_timings_or_the_proxys(call):
    rates = Rates()
    for _ in range(5):
        rates.learn("a", call.timing(0), swapped=False)
    assert rates.speed("a").prefill_tokens_per_s == pytest.approx(2000, 0.03)
    assert rates.speed("a").output_tokens_per_s == rates.speed("unseen").output_tokens_per_s == pytest.approx(100, 0.01)


def test_an_untimed_whole_reply_still_teaches_its_duration():
    rates = Rates()
    rates.learn(
        "a", finished(OPENAI_CHAT, False, first_output=2.0, ended=2.0, output_tokens=400).timing(1000), swapped=False
    )
    assert rates.speed("a").seconds(1000, 400) == pytest.approx(2, 0.1)


def test_only_a_real_load_teaches_the_load_time_and_a_failure_teaches_nothing():
    rates = Rates()
    rates.learn("a", finished(status="cancelled", output_tokens=500, generation_ms=1).timing(0), swapped=False)
    assert rates.speed("a") == Speed()
    rates.learn("a", finished(output_tokens=5, generation_ms=100, load_ms=20_000).timing(0), swapped=True)
    rates.learn("a", finished(output_tokens=5, generation_ms=100, load_ms=100).timing(0), swapped=False)
    assert rates.speed("a").load_s == pytest.approx(20, 0.1)


def test_model_names_from_clients_cannot_grow_the_rates():
    rates = Rates()
    for number in range(MAX_LLMS * 2):
        rates.learn(str(number), finished(output_tokens=5, generation_ms=100).timing(0), swapped=False)
    assert len(rates.known()) == MAX_LLMS


def test_a_request_survives_a_failing_predictor_and_a_hung_replica(monkeypatch):
    monkeypatch.setattr(replicas, "PROBE_TIMEOUT_S", 0.01)
    follower = SimpleNamespace(
        model=SimpleNamespace(
            predict=lambda *_, **__: 1 / 0, manifest=SimpleNamespace(data=SimpleNamespace(median_tokens=0))
        )
    )

    async def main(hung, healthy):
        pool = Pool([Replica(hung.url), Replica(healthy.url)], NOTICES)
        gate = Scheduler(pool, Predicting(follower, NOTICES), ServeOptions(max_queue=0), NOTICES, None)
        runner = web.ServerRunner(web.Server(Proxy(gate, host_guard("127.0.0.1"), NOTICES, None).handle))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        pending = Pending(runner.addresses[0][1], "POST", "/api/chat", chat("Soup?"))
        await asyncio.to_thread(hung.next)
        hung.hung = True
        await pool.check(pool.replicas[0])
        (await asyncio.to_thread(healthy.next)).finish()
        answer = await asyncio.to_thread(pending.answer)
        await runner.cleanup()
        await pool.close()
        return answer.status, [replica.up for replica in pool.replicas]

    with Backend() as hung, Backend() as healthy:
        assert asyncio.run(main(hung, healthy)) == (200, [False, True])


def test_a_hung_replica_loses_only_the_answers_that_stand_still(monkeypatch):
    monkeypatch.setattr(replicas, "PROBE_TIMEOUT_S", 0.01)

    async def main(url):
        pool = Pool([Replica(url), Replica("http://127.0.0.1:1")], NOTICES)
        async with asyncio.timeout(None) as stalled, asyncio.timeout(None) as moving, asyncio.timeout(None) as unbegun:
            heard = {stalled: -math.inf, moving: math.inf, unbegun: None}
            pool.replicas[0].answering = {each: SimpleNamespace(heard=moment) for each, moment in heard.items()}
            await pool.check(pool.replicas[0])
            cut = [each.when() is not None for each in heard]
            stalled.reschedule(None)
        await pool.close()
        return cut

    with Backend() as backend:
        backend.hung = True
        assert asyncio.run(main(backend.url)) == [True, False, False]


def test_ollama_says_which_models_it_holds():
    async def main(url):
        pool = Pool([Replica(url)], NOTICES)
        await pool.check(pool.replicas[0])
        await pool.close()
        return pool.replicas[0]

    with Backend() as backend:
        backend.loaded = ["a", "B"]
        replica = asyncio.run(main(backend.url))
    assert [replica.needs_load(llm) for llm in "abc"] == [False, False, True]
