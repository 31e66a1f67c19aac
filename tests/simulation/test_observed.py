import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outlen.cli.output import print_json
from outlen.simulation.waits import wording as words
from outlen.simulation.waits.observed import _verdict, waits_in_traces
from support.evaluation import write_traces
from support.toy import toy_version
from support.waits import UNSERVED, Day, visit


def compared(traces):
    (only,) = waits_in_traces(traces, "bundled/general").comparisons
    return only


def said(traces):
    own = compared(traces)
    return " ".join([*words.verdict(own), *words.who_moved(own)])


def means(own):
    return own.all.outlen.mean_s, own.all.arrival_order.mean_s


def truth(*days):
    waits = np.hstack([[day.reordered, day.in_order] for day in days])
    return pytest.approx(tuple(waits.mean(axis=1)), rel=0.01)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("mode", ["serve", "shadow"])
def test_either_order_is_recovered_from_the_other(mode, slots, old):
    day = Day(slots=slots, writer="asker" if old else "writer")
    own = compared(day.traces(mode, old=old)[::-1])
    assert (own.mode, own.verdict, own.backend.slots) == (mode, "helps", slots)
    assert means(own) == truth(day)
    assert own.saved_s == pytest.approx((day.in_order - day.reordered).sum(), rel=0.02)
    assert own.most_paid_s == pytest.approx((day.reordered - day.in_order).max(), rel=0.02)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("streamed", [False, True])
def test_waits_that_a_backend_does_not_report_are_worked_out(slots, streamed):
    day = Day(slots=slots)
    traces = [
        replace(trace, queue_ms=None, ttft_ms=trace.queue_ms + 5 if streamed else None)
        for trace in day.traces("recorded")
    ]
    own = compared(traces)
    assert own.backend.slots == slots and own.backend.waits_inferred
    assert own.all.arrival_order.mean_s == pytest.approx(day.in_order.mean(), rel=0.01)


def test_one_slot_that_is_not_served_in_order_is_not_taken_for_several():
    day = Day(predict=lambda tokens: np.random.default_rng(0).permutation(tokens))
    own = compared(day.traces("serve", queue_ms=None, **UNSERVED))
    assert own.backend.slots == 1 and means(own)[1] == pytest.approx(day.reordered.mean(), rel=0.01)


def test_a_request_that_was_sent_early_is_not_taken_to_be_served_while_it_waits_in_the_backend():
    day, traces = Day(), []
    for number, trace in enumerate(day.traces("serve")):
        held_ms = max(trace.held_ms - 4000 * (number % 2), 0)
        traces.append(replace(trace, held_ms=held_ms, queue_ms=held_ms))
    own = compared(traces)
    assert own.backend.slots == 1 and means(own) == truth(day)


def test_several_slots_are_not_taken_for_one_when_length_says_nothing_of_time():
    day = Day(slots=3)
    for seed in range(4):
        lengths = np.random.default_rng(seed).integers(1, 100, len(day.tokens)).tolist()
        traces = [replace(trace, output_tokens=n) for trace, n in zip(day.traces("serve"), lengths, strict=True)]
        assert compared(traces).backend.slots == 3


def test_a_wait_is_what_the_backends_own_timings_leave_over():
    own = compared([visit(0, 3, 2, queue_ms=None, prefill_ms=500, generation_ms=1500, **UNSERVED)])
    assert own.all.arrival_order.mean_s == 3 and not own.backend.waits_inferred


def test_a_replica_that_joins_later_counts_only_from_then():
    one, two = Day(slots=1), Day(slots=2, seed=1)
    assert means(compared([*one.traces("serve"), *two.traces("serve", start=86400)])) == truth(one, two)


def test_llms_with_slots_of_their_own_are_told_from_llms_that_share():
    a, b = Day(), Day(seed=1, load=0.6)
    apart = compared([*a.traces("serve", model="a"), *b.traces("serve", model="b:latest")])
    assert apart.backend.slots_for_each_llm and means(apart) == truth(a, b)
    assert [group.name for group in apart.by_llm] == ["a", "b"]
    unreported = [*a.traces("recorded", model="a", queue_ms=None), *b.traces("recorded", model="b", queue_ms=None)]
    assert means(compared(unreported))[1] == pytest.approx(means(apart)[1], rel=0.01)
    shared = compared([replace(trace, model="ab"[n % 2]) for n, trace in enumerate(a.traces("serve"))])
    assert shared.backend.loading_share == 0
    assert not shared.backend.slots_for_each_llm and means(shared) == truth(a)


def swapping(order, shadow):
    """Ten requests a minute, for two LLMs in turn. Each takes 2 s, and 3 s more after a change."""
    traces, last = [], None
    for minute in range(0, 600, 60):
        now = minute + 1
        for n in order:
            service, last = 2 + 3 * (n % 2 != last), n % 2
            traces.append(visit(minute + n / 10, now - minute - n / 10, service, shadow=shadow, model="ab"[last]))
            now += service
    return traces


def test_arrival_order_is_charged_for_the_loads_that_it_would_make():
    grouped, in_order = compared(swapping([0, 2, 4, 6, 8, 1, 3, 5, 7, 9], False)), compared(swapping(range(10), True))
    # Where every request follows a change, its 3 s of loading cannot be told from its work, and so are no wait.
    assert grouped.verdict == "helps" and means(grouped)[1] == pytest.approx(means(in_order)[1] + 3, rel=0.01)
    assert "The real gain should be larger: 5" in said(swapping([0, 2, 1, 3, 4, 5, 6, 7, 8, 9], True))


def test_a_backends_bookkeeping_is_not_a_queue():
    rng = np.random.default_rng(0)
    own = compared([visit(n + rng.random(), rng.random() * 0.06, 3.0, shadow=True) for n in range(200)])
    assert (own.verdict, own.cause) == ("nothing", "no_queue")


def test_an_outage_is_not_blamed_on_the_order():
    traces = [visit(0, 0, 1), *(visit(0.5 + n / 100, 60 + n - n / 100, 1) for n in range(30))]
    own = compared(traces)
    assert own.verdict == "nothing" and own.all.arrival_order.mean_s == pytest.approx(own.all.outlen.mean_s)


def test_one_worked_by_hand():
    # The second is long and lets the third by; the fourth leaves before its turn.
    traces = [visit(0, 0, 10), visit(1, 11, 20, 900), visit(2, 8, 2), visit(3, 4, 0, 0, status="cancelled")]
    own = compared([*traces, visit(62, 0, 2, None, status="error")])
    assert [(each.outlen_s, each.arrival_order_s) for each in own.worst] == [(11, 9), (8, 28), (4, 4)]
    assert (own.saved_s, own.gained, own.paid, own.most_paid_s) == (18, 1, 1, 2)
    assert (own.cancelled, own.gave_up, own.failed, own.verdict) == (1, 1, 1, "too_few")
    assert [(group.name, group.requests) for group in own.by_class] == [("short", 2), ("long", 1), ("unfinished", 1)]
    assert own.backend.busy_share == 34 / 64 and own.backend.waited_share == 0.6


def test_the_busiest_hour_is_found():
    own = compared([visit(0, 0, 360), visit(20000, 0, 900), visit(22000, 0, 900), visit(35640, 0, 360)])
    assert (own.backend.busy_share, own.backend.busiest_hour_share) == (0.07, 0.5)


def test_it_says_who_gained_and_who_paid():
    gained, paid = said(Day(writer="writer").traces("serve")).split("rose most")
    assert "People wait less" in gained and "short answers" in gained and "client asker" in gained
    assert "long answers" in paid and "client writer" in paid and "asker" not in paid


@pytest.mark.parametrize(
    ("day", "verdict", "cause"),
    [
        ({"load": 0.02}, "about as long", "hardly a queue"),
        ({"lengths": (300, 300, 300)}, "about as long", "Even perfect predictions"),
        ({"predict": lambda tokens: tokens * 0 + 100}, "about as long", "--learn"),
        ({"predict": lambda tokens: 1300 - tokens}, "longer", "--learn"),
    ],
)
@pytest.mark.parametrize(("mode", "opening"), [("serve", "People wait"), ("shadow", "People would wait")])
def test_it_says_when_it_does_not_help_and_why(day, verdict, cause, mode, opening):
    text = said(Day(**day).traces(mode))
    assert text.startswith(f"{opening} {verdict} with outlen") and cause in text


def test_priorities_are_named_as_the_cause():
    traces = [replace(t, priority="high" if t.output_tokens > 1000 else "normal") for t in Day().traces("shadow")]
    assert compared(traces).verdict == "harms" and "but the priorities" in said(traces)


def chain(name, start, waits, service, **fields):
    """Requests that each come a tenth of a second after the last one's answer, as `serve` notes them."""
    traces = []
    for step, wait in enumerate(waits):
        notes = {"id": f"{name}{step}", "follows": f"{name}{step - 1}", "served_as": "job" if step >= 2 else "person"}
        traces.append(visit(start, wait, service, client=name, **notes | fields))
        start += wait + service + 0.1
    return traces


def test_a_chain_is_replayed_as_a_chain():
    # A job's third step, which came at 2.2 s, let a person's 10 s answer go first. Its later steps waited for nobody.
    job = chain("job", 0, [0, 0, 10.1, *[0] * 20], 1)
    own = compared([*job, visit(2.15, 0, 0.15, id="a"), visit(2.25, 0.05, 10, id="b")])
    # In arrival order the person waits for that one step, and the fourth step waits for the person instead.
    assert (own.people.requests, own.people.arrival_order.max_s) == (2, pytest.approx(1.05))
    assert own.by_role[-1].arrival_order.max_s == pytest.approx(9.9)
    assert own.by_role[-1].arrival_order.mean_s == pytest.approx(10 / 23)
    assert own.jobs.all.requests == 1 and own.jobs.all.outlen.mean_s == pytest.approx(35.3)
    assert own.jobs.all.arrival_order.mean_s == pytest.approx(35.2)


def beside_a_batch(people_first, workers, answer_s=4, every_s=40.37, quiet_s=0):
    """Workers keep a slot full with 1 s requests. A person asks at a steady pace, but for `quiet_s` at each end."""
    asked = dict.fromkeys(range(workers), 0)
    traces, now, came = [], 0.0, {who: who / 100 for who in asked} | {"ann": quiet_s + 20.0}
    while now < 1200:
        ready = [who for who in came if came[who] <= now]
        who = min(ready, key=lambda who: (people_first and who != "ann", came[who]))
        if who == "ann":
            traces.append(visit(came[who], now - came[who], answer_s, 400, not people_first, client="ann"))
            now, came[who] = now + answer_s, came[who] + every_s
            if came[who] > 1200 - quiet_s:
                del came[who]
        else:
            notes = {"id": f"{who}.{asked[who]}", "follows": f"{who}.{asked[who] - 1}", "served_as": "job"}
            traces.append(visit(came[who], now - came[who], 1, 100, not people_first, client="batch", **notes))
            now, came[who], asked[who] = now + 1, now + 1.01, asked[who] + 1
    return traces


@pytest.mark.parametrize("on", [True, False])
def test_people_and_jobs_are_judged_apart(on):
    own, other = compared(beside_a_batch(on, workers=3)), compared(beside_a_batch(not on, workers=3))
    assert (own.verdict, own.people.requests, own.jobs.verdict, own.jobs.all.requests) == ("helps", 30, "nothing", 1)
    for order in ("outlen", "arrival_order"):
        assert getattr(own.people, order).mean_s == pytest.approx(getattr(other.people, order).mean_s, abs=0.15)
    lines = words.verdict(own)
    assert lines[0].startswith("People") and lines[2].startswith("Jobs")


@pytest.mark.parametrize("held_together", [10_000, 200])
def test_chains_are_found_in_traces_that_do_not_name_them(held_together, monkeypatch):
    monkeypatch.setattr("outlen.simulation.waits.records._LINKED_TOGETHER", held_together)
    named = beside_a_batch(False, workers=3)
    own = compared([replace(trace, id=None, follows=None, served_as=None) for trace in named])
    assert (own.verdict, own.people.requests) == ("helps", 30)
    assert own.jobs.all.arrival_order.mean_s == pytest.approx(compared(named).jobs.all.arrival_order.mean_s)


def test_an_agents_next_task_in_the_same_conversation_is_another_job():
    first, second = chain("a", 0, [0] * 10, 1), chain("b", 500, [0] * 10, 1)
    jobs = compared([*first, replace(second[0], follows="a9"), *second[1:]]).jobs.all
    assert (jobs.requests, jobs.outlen.max_s) == (2, pytest.approx(10.9))


def test_an_editor_hangs_up_when_it_wants_its_next_completion():
    # Three completions passed a long answer that had come earlier. Behind it, only the last would have been waited for.
    completions = [visit(2 + n, 3 - n / 2, 0.5, client="editor", kind="completion") for n in range(3)]
    own = compared([visit(0, 0, 5), visit(1, 5.5, 60), *completions])
    editor = next(group for group in own.by_client if group.name == "editor")
    assert editor.arrival_order.mean_s == pytest.approx((3.5 + 3 + 61) / 3)


@pytest.mark.parametrize(
    ("gains", "matters", "unseen_s", "verdict"),
    [
        ([4, 3.5, 4.5], 1, 0, "helps"),
        ([-4, -3.5, -4.5], 1, 0, "harms"),
        ([0.8, 0.8, 0.8], 0.3, 0, "cannot_tell"),
        ([2, -2, 6], 1, 0, "cannot_tell"),
        ([0, -4, 4], 1, 0, "cannot_tell"),
        ([0.2, 0, 0.4], 1, 0, "nothing"),
        ([0.8, 0.6, 1], 1, 0, "cannot_tell"),
        ([0.2, 0, 0.4], 1, 2, "cannot_tell"),
        ([4, 3.5, 4.5], 1, 3, "cannot_tell"),
        ([-4, -3.5, -4.5], 1, 3, "harms"),
    ],
)
def test_a_difference_that_chance_could_make_or_hide_is_no_verdict(gains, matters, unseen_s, verdict):
    assert _verdict(10 + np.array([np.zeros(3), gains]), matters, unseen_s) == verdict


@pytest.mark.parametrize("on", [True, False])
def test_jobs_are_not_called_unharmed_where_people_may_ask_much_more(on):
    own = compared(beside_a_batch(on, workers=25, answer_s=20, every_s=50.37, quiet_s=300))
    assert own.jobs.all.outlen.mean_s == pytest.approx(own.jobs.all.arrival_order.mean_s, rel=0.02)
    assert own.jobs.verdict == "cannot_tell"


def test_a_request_that_gave_up_does_its_work_in_an_order_that_reaches_it():
    left = visit(1, 6, 0, 0, status="cancelled", expected_s=3)
    own = compared([visit(0, 0, 2), left, visit(1.5, 0.5, 10)])
    assert own.all.arrival_order.max_s == 3.5


def test_a_client_has_the_latest_name_that_it_was_given():
    names = enumerate([None, "old", "ann", None])
    own = compared([visit(10 * n, 0, 1, client="key-1", client_name=name) for n, name in names])
    assert [(group.name, group.requests) for group in own.by_client] == [("ann", 4)]


def test_the_rank_that_serve_noted_is_the_one_replayed():
    traces = [replace(t, expected_s=30 - t.output_tokens / 50) for t in Day().traces("shadow")]
    assert compared(traces).verdict == "harms"


def test_too_many_slots_are_named_as_the_cause():
    traces = [replace(t, held_ms=0, shadow=False) for t in Day().traces("shadow")]
    assert "Lower --slots" in said(traces)


def test_one_client_that_pays_is_not_lost_among_many():
    day = Day()
    victim = int((day.reordered - day.in_order).argmax())
    traces = [
        replace(trace, client="victim" if n == victim else f"c{n % 40}") for n, trace in enumerate(day.traces("serve"))
    ]
    own = compared(traces)
    assert len(own.by_client) == 13 and sum(group.requests for group in own.by_client) == len(traces)
    assert "client victim" in words.who_moved(own)[-1]


def test_accuracy_is_that_of_the_latest_predictor():
    day = Day(predict=lambda tokens: tokens / 2)
    newer = [replace(t, predicted_by="toy:2") for t in day.traces("serve", start=86400)]
    own = compared([*Day(predict=lambda tokens: 1300 - tokens).traces("serve"), *newer]).accuracy
    assert (own.predictor, own.answers, own.tau, own.length_ratio) == ("toy:2", 400, 1, 2)


_ODD = st.builds(
    visit,
    st.sampled_from([0, 0.001, 1, 5, 1e6]),
    st.sampled_from([0, 0.01, 2, 1e8]),
    st.sampled_from([0, 1, 30]),
    st.sampled_from([None, 0, 900]),
    st.booleans(),
    status=st.sampled_from(["ok", "error", "cancelled"]),
    model=st.sampled_from([None, "a", "b"]),
    queue_ms=st.sampled_from([None, 0, 2000, 1e12]),
)


@settings(max_examples=100)
@given(st.lists(_ODD, min_size=1, max_size=4), st.sampled_from([1, 20]))
@pytest.mark.filterwarnings("error")
def test_any_traces_give_finite_figures_and_words(traces, times):
    traces = [*traces, replace(traces[0], status="ok", served_as=None)]
    result = waits_in_traces(traces * times, "bundled/general")
    print_json(result)  # refuses NaN
    assert sum(own.all.requests for own in result.comparisons) == sum(t.status != "error" for t in traces) * times
    assert min(min(means(own)) for own in result.comparisons) >= 0
    assert "nan" not in str(words.blocks(result))


def test_the_command_keeps_modes_apart_and_shows_no_prompt(cli, tmp_path):
    before, after = Day(), Day(seed=1)
    replayed, refused = replace(visit(0, 0, 1), origin="replay"), visit(1, 0, 0, None, status="error", **UNSERVED)
    traces = [*before.traces("shadow"), *after.traces("serve", start=2 * 86400), replayed, refused]
    file = write_traces(tmp_path / "t.jsonl", traces)
    result, as_json = cli("waits", file), cli("waits", file, "--json")
    assert result.out.index("People wait less") < result.out.index("People would wait less")
    assert "Left out 1 trace: replayed" in result.err and "Left out 1 trace: refused" in result.err
    assert "secret" not in result.out + as_json.out
    latest, earlier = as_json.json["comparisons"]
    assert latest["all"]["outlen"]["mean_s"] == pytest.approx(after.reordered.mean())
    assert earlier["all"]["arrival_order"]["mean_s"] == pytest.approx(before.in_order.mean())
    (only,) = cli("waits", file, "--until", earlier["last"][:10], "--json").json["comparisons"]
    assert only == earlier


def test_two_deployments_are_not_taken_for_one_queue(cli, home):
    for domain, day, start in (("chat", Day(60), 0), ("code", Day(50, seed=1), 86400)):
        (home / "traces" / domain).mkdir(parents=True)
        write_traces(home / "traces" / domain / "traces.jsonl", day.traces("serve", start=start, domain=domain))
    result = cli("waits", "--json")
    assert result.json["comparisons"] == cli("waits", "--domain", "code", "--json").json["comparisons"]
    assert "Left out 60 traces: of other domains" in result.err


def test_recorded_traces_are_ranked_by_the_model_that_is_named(cli, tmp_path):
    file = write_traces(tmp_path / "t.jsonl", Day().traces("recorded"))
    right, wrong = toy_version(tmp_path / "right"), toy_version(tmp_path / "wrong", slope=-10.0, offset=1400.0)
    assert "People would wait less" in cli("waits", file, "--model", right).out
    assert "People would wait longer" in cli("waits", file, "--model", wrong).out


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"origin": "replay"}, "replayed"),
        *(({"time": time}, "have no `time`") for time in (None, "0001-01-01T00:00:00+05:00")),
    ],
)
def test_traces_without_waits_get_the_way_on(cli, tmp_path, fields, why):
    result = cli("waits", write_traces(tmp_path / "t.jsonl", Day(30).traces("recorded", **fields)))
    assert result.code == 1 and why in result.err and "--shadow" in result.err
