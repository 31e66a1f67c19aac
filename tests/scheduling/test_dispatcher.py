"""Slots, loaded LLMs and the prompt cache, against servers that tell nothing but which LLMs they hold."""

import random

import pytest
from virtual import SPEED, Ask, Deployment

from outlen.scheduling.chains import Link, Role
from outlen.scheduling.cost import MAX_LLMS, AnswerTiming, Rates, Speed, prefix_of_text, shared_tokens
from outlen.scheduling.dispatcher import Dispatcher, Reason
from outlen.scheduling.lanes import Admission, ReplicaState, Ticket
from outlen.scheduling.policy import SERVE_DEFAULTS, Priority

REPLIES = ["streamed", "timed", "untimed"]


def document(name, question="", tokens=2000):
    return (f"Document {name}. " * tokens)[: tokens * 4] + f"Question {question}"


def both(make, **backend):
    """The same requests direct and through the dispatcher."""
    return [Deployment(direct=direct, **backend).run(make()) for direct in (True, False)]


@pytest.mark.parametrize("replies", REPLIES)
@pytest.mark.parametrize("parallel", [1, 2, 3, 8])
def test_the_number_of_slots_is_found(parallel, replies):
    rng = random.Random(parallel)
    asks = [Ask(number * 5 / parallel, rng.uniform(3, 15)) for number in range(60 * parallel)]
    deployment = Deployment(parallel=parallel, replies=replies).run(asks)
    missed = parallel // 8 if replies == "untimed" else 0  # such a reply shows little of when it began
    assert parallel - missed <= deployment.states[0].most_slots() <= parallel
    assert sum(each.started > each.sent for each in asks) < len(asks) / 4  # few wait inside the backend


def test_a_free_slot_that_was_not_known_costs_a_second_once():
    asks = [Ask(at, 20) for at in (0, 1, 1, 1, 100, 100, 100, 100)]
    Deployment(parallel=4).run(asks)
    assert [each.wait for each in asks] == pytest.approx([0, 1, 1, 1, 0, 0, 0, 0], abs=0.05)


def test_the_first_trial_does_not_upset_the_order():
    asks = [Ask(0, 5), Ask(0.2, 9), Ask(0.4, 1)]
    Deployment().run(asks)
    assert [each.started for each in asks] == [0, 6, 5]


@pytest.mark.parametrize("replies", REPLIES)
@pytest.mark.parametrize("parallel", [1, 2])
def test_a_batch_job_does_not_pay_for_the_backends_setup(parallel, replies):
    sides = [Deployment(parallel=parallel, replies=replies, setup_s=0.1, direct=direct) for direct in (True, False)]
    for deployment in sides:
        for number in range(6):
            deployment.worker(60, 0.4, at=number / 20, predicted=3)
        deployment.run([person := Ask(20, 7, client="person")])
    assert sides[1].mean_latency < 1.05 * sides[0].mean_latency and person.wait < 1


@pytest.mark.parametrize("replies", REPLIES)
def test_requests_that_pass_each_other_in_setup_are_not_taken_for_slots(replies):
    deployment = Deployment(replies=replies, setup_s=0.1)
    for round_ in range(8):
        deployment.run([Ask(10 * round_, 0.3) for _ in range(6)])
        assert deployment.states[0].most_slots() == 1


def test_a_request_that_began_late_in_anothers_answer_is_not_taken_for_a_fifth_slot():
    replica, rates = ReplicaState(0, None), Rates(SPEED)
    *first, passed, passing = [Ticket(0) for _ in range(5)]
    for ticket in first:
        replica.start(ticket, 0, Admission.free_slot)
        replica.first_output(ticket.run, 0.1)
    replica.start(passed, 10, Admission.trial)
    replica.start(passing, 10.01, Admission.trial)
    # The last takes the fourth slot. As it ends, the other begins, and the proxy hears of that first.
    replica.first_output(passed.run, 14)
    replica.end(passing, 14.01, AnswerTiming(10, 400, total_s=4, output_s=3.9), rates)
    assert replica.most_slots() == 4


def test_slots_that_have_gone_are_noticed():
    deployment = Deployment(parallel=4).run([Ask(0, 3) for _ in range(20)])
    deployment.servers[0].parallel = 1
    assert deployment.run([Ask(100, 3) for _ in range(100)]).states[0].most_slots() == 1


@pytest.mark.parametrize("slots", [None, 1])
def test_each_loaded_llm_has_slots_of_its_own(slots):
    asks = [Ask(0, 30), Ask(0.5, 30), Ask(1, 2, llm="b")]
    Deployment(slots=slots, fit=2, loaded="ab").run(asks)
    assert asks[2].wait == 0


@pytest.mark.parametrize("replies", REPLIES)
def test_an_llm_that_fits_beside_a_busy_one_is_loaded_at_once(replies):
    asks = [Ask(0, 5), Ask(1, 30, llm="b"), Ask(8, 2)]
    Deployment(fit=2, replies=replies).run(asks)
    assert [each.wait for each in asks] == [0, 0, 0]


@pytest.mark.parametrize("backend", [{}, {"replies": "untimed"}, {"max_loaded": 1, "parallel": 4, "slots": 4}])
def test_llms_are_never_swapped_more_than_in_arrival_order(backend):
    def make():
        rng = random.Random(seed)
        llms = [llm for _ in range(rng.randint(2, 12)) for llm in rng.choice("abc") * rng.randint(1, 6)]
        gap = rng.choice([0.01, 1, 4])
        return [Ask(n * gap, rng.choice([0.2, 3, 10, 30]), llm=llm, client=n) for n, llm in enumerate(llms)]

    saved = 0
    for seed in range(30):  # noqa: B007
        direct, served = both(make, **backend)
        assert served.servers[0].loads <= direct.servers[0].loads
        saved += direct.servers[0].loads - served.servers[0].loads
    assert saved > 20


@pytest.mark.parametrize("parallel", [1, 3])
def test_load_options_cause_no_more_reloads_than_in_arrival_order(parallel):
    def make():
        rng = random.Random(seed)
        sizes = [size for _ in range(4) for size in [rng.choice([1024, 2048, 4096])] * rng.randint(1, 5)]
        return [Ask(at / 4, rng.choice([0.2, 3, 10]), options=(size,), client=at) for at, size in enumerate(sizes)]

    for seed in range(10):  # noqa: B007
        direct, served = both(make, parallel=parallel)
        assert served.servers[0].loads <= direct.servers[0].loads


def test_a_request_that_passes_another_in_setup_does_not_show_that_their_llms_fit():
    def make():
        return [Ask(at + n / 10, (3, 1, 2)[n % 3], llm="aaabbb"[n], client=n) for at in (0, 40, 80) for n in range(6)]

    direct, served = Deployment(direct=True).run(make()), Deployment(setup_s=0.3, lists=False).run(make())
    assert served.servers[0].loads <= direct.servers[0].loads


def test_each_waiting_request_has_its_reason():
    replica = ReplicaState(0, slots=1)
    replica.swaps = True
    dispatcher = Dispatcher(SERVE_DEFAULTS, [replica], Rates())
    dispatcher.add(Ticket(0, llm="a"))
    dispatcher.dispatch(0)
    wanted = {
        Ticket(1, llm="a", expected_tokens=90): Reason.shorter,
        Ticket(2, llm="a", expected_tokens=10): Reason.slot,
        Ticket(3, llm="a", expected_tokens=90): Reason.earlier,
        Ticket(4, Link(role=Role.job), llm="a"): Reason.people,
        Ticket(5, priority=Priority.low, llm="a"): Reason.priority,
        Ticket(6, llm="b", expected_tokens=90): Reason.swap,
        Ticket(7, llm="a", expected_tokens=90, may_use=lambda number: False): Reason.down,
    }
    for ticket in wanted:
        dispatcher.add(ticket)
    assert dispatcher.reasons() == wanted


def test_an_llm_that_must_be_loaded_is_not_starved():
    deployment, other = Deployment(slots=2, parallel=2, max_loaded=1), Ask(5, 7, llm="b")
    for number in range(5):
        deployment.worker(200, 1, at=number / 7)
    deployment.run([other])
    assert other.wait < 30


@pytest.mark.parametrize("gap", [0.05, 2, 8])
@pytest.mark.parametrize("grouped", [True, False])
def test_questions_on_shared_documents_need_no_more_prefill(gap, grouped):
    def make():
        rng = random.Random(seed)
        names = sorted("abc" * 8) if grouped else "abc" * 8
        return [Ask(at * gap, rng.choice([1, 3, 12]), document(name, at)) for at, name in enumerate(names)]

    for seed in range(6):  # noqa: B007
        direct, served = both(make)
        assert served.servers[0].prefilled <= direct.servers[0].prefilled * (1.01 if grouped else 0.6)
        assert served.mean_latency < direct.mean_latency


@pytest.mark.parametrize("gap", [0.4, 0.9])
def test_people_who_each_send_a_few_questions_do_not_take_turns(gap):
    def make():
        rng, names = random.Random(seed), sorted("abc" * 4)
        asks = enumerate(names)
        return [Ask(at * gap, rng.choice([0.2, 1.5]), document(name, at, 190), client=name) for at, name in asks]

    for seed in range(8):  # noqa: B007
        direct, served = both(make)
        assert served.servers[0].prefilled <= direct.servers[0].prefilled * 1.01


def test_a_batch_jobs_cached_prompt_holds_a_person_back_only_briefly():
    deployment, person = Deployment(slots=1), Ask(40, 10, "Hello", client="person")
    for _ in range(4):
        deployment.worker(40, 0.5, text=document("a"), client="batch")
    deployment.run([person])
    assert person.wait < 5


def test_a_short_request_does_not_evict_what_many_wait_for():
    asks = [*(Ask(0, 4, document("a", number)) for number in range(4)), Ask(0.5, 1, "Hello")]
    Deployment(slots=1).run(asks)
    assert max(asks, key=lambda each: each.started) is asks[-1]


@pytest.mark.parametrize(("keeps", "first"), [(1, "Hello"), (16, "Document a")])
def test_an_older_prompt_counts_as_cached_only_where_replies_showed_that(keeps, first):
    earlier = [Ask(40 * number, 1, document(name, number)) for number, name in enumerate("abab")]
    asks = [Ask(200, 5, document("b", 9)), Ask(201, 8, "Hello"), Ask(201, 1, document("a", 9))]
    Deployment(slots=1, keeps=keeps).run(earlier + asks)
    assert min(asks[1:], key=lambda each: each.started).text.startswith(first)


def agent(name, steps, at, pause=0.5):
    def step(now, number=0):
        text = document(name, tokens=1500 + 200 * number).removesuffix("Question ")
        return Ask(now + pause, 2, text, client=name, then=number + 1 < steps and (lambda now: step(now, number + 1)))

    return step(at)


@pytest.mark.parametrize("keeps", [1, 16])
def test_an_agent_beside_chat_is_no_slower(keeps):
    def make():
        rng = random.Random(seed)
        chat = [Ask(rng.uniform(0, 600), rng.choice([1, 3, 8, 25]), f"Chat {n}", client=n) for n in range(45)]
        return [agent("x", 10, 30), *chat]

    task, mean = [0, 0], [0, 0]
    for seed in range(8):  # noqa: B007
        for side, deployment in enumerate(both(make, keeps=keeps)):
            task[side] += max(each.ended for each in deployment.asks if each.client == "x") - 30
            mean[side] += deployment.mean_latency
    assert mean[1] < mean[0] and task[1] < 1.05 * task[0], (task, mean)


def test_a_conversation_goes_back_to_its_replica():
    deployment = Deployment(slots=1, replicas=3).run([agent("x", 6, 0, 1), agent("y", 6, 0, 7), agent("z", 6, 0, 11)])
    assert sorted({(each.client, each.replica) for each in deployment.asks}) == [("x", 0), ("y", 1), ("z", 2)]


@pytest.mark.parametrize(("busy_s", "replica"), [(3, 0), (60, 1)])
def test_it_waits_for_its_replica_only_if_that_is_quicker(busy_s, replica):
    asks = [Ask(0, 1, document("a")), Ask(30, busy_s, document("a", 1)), Ask(31, 1, document("a", 2))]
    Deployment(slots=1, replicas=2).run(asks)
    assert asks[2].replica == replica


@pytest.mark.parametrize("replies", ["streamed", "timed"])
def test_prefill_speed_is_learnt_from_uncached_tokens(replies):
    asks = [Ask(40 * number, 1, document("aaab"[number % 4], number)) for number in range(12)]
    deployment = Deployment(replies=replies, keeps=2, believed=Speed()).run(asks)
    assert deployment.dispatcher.rates.speed("a").prefill_tokens_per_s == pytest.approx(
        SPEED.prefill_tokens_per_s, 0.05
    )


def test_a_shared_beginning_is_placed_closely():
    for size in (1000, 50_000, 3_000_000):
        text = "".join(map(str, range(size // 2)))[:size]
        found = shared_tokens(prefix_of_text(text + "a" * 999), prefix_of_text(text + "b" * 999))
        assert size * 0.96 - 128 < found * 4 <= size
        assert shared_tokens(prefix_of_text(text), prefix_of_text("x" + text)) == 0


@pytest.mark.parametrize(
    "timing",
    [
        AnswerTiming(2000, 500, 6.0, prefill_s=1.0, output_s=5.0),
        AnswerTiming(2000, 500, 6.0, first_output_s=1.0),
        AnswerTiming(3000, 500, 6.0, first_output_s=1.0, cached_tokens=1000),
    ],
)
def test_speeds_come_from_the_servers_timings_or_the_proxys(timing):
    rates = Rates()
    for _ in range(5):
        rates.learn("a", timing, swapped=False)
    assert rates.speed("a").prefill_tokens_per_s == pytest.approx(2000, 0.03)
    assert rates.speed("a").output_tokens_per_s == rates.speed("unseen").output_tokens_per_s == pytest.approx(100, 0.01)


def test_made_up_llm_names_do_not_pile_up():
    deployment = Deployment().run([Ask(10 * number, 1, llm=str(number)) for number in range(3 * MAX_LLMS)])
    assert len(deployment.dispatcher.rates.known()) == MAX_LLMS >= len(deployment.states[0].lanes)
