import asyncio
import html
import re
import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from outlen.proxy.outcomes import Outcome
from outlen.proxy.queue.snapshot import Finished, ReplicaView, RequestView, Snapshot
from outlen.proxy.status import page as status
from outlen.simulation.waits.observed import waits_in_traces
from outlen.simulation.waits.wording import verdict
from support.proxy import Backend, Running, chat, served, until
from support.waits import RATE, START, Day

REPLICA = ReplicaView("http://127.0.0.1:1", True, "ollama", 0, 1, ())


def view(arrived=0.0, held_s=0.0, tokens=100, **fields):
    known = {"client": "asker", "priority": "normal", "llm": "m", "predicted_tokens": tokens, "predicted_label": None}
    known |= {"held_s": held_s, "running_s": None, "replica": None, "arrived": START + arrived, "predictor": "toy:1"}
    known |= {"expected_s": tokens / RATE, "id": str(arrived), "follows": None, "served_as": "person", "kind": "chat"}
    return RequestView(**known | {"reason": "people go first"} | fields)


def finished(arrived, wait, tokens, status="ok", **fields):
    return Finished(view(arrived, wait, tokens, **fields), wait + tokens / RATE, 0.0, status, tokens)


def requests_of(day, shadow=False):
    waits = day.in_order if shadow else day.reordered
    return [finished(day.arrivals[n], wait, int(day.tokens[n]), client=day.clients[n]) for n, wait in enumerate(waits)]


def live(ended=(), problem=None, outcomes=(), **now):
    fields = {"model": "toy:1", "variant": "text", "shadow": False, "replicas": (REPLICA,), "speeds": {}}
    snapshot = Snapshot(**fields | {"waiting": (), "running": ()} | now)
    page = status.Status(
        lambda: snapshot,
        outcomes,
        Mock(**{"learning.return_value": None, "adapting.return_value": None}),
        lambda: problem,
    )
    for each in ended:
        page.add(each)
    return page


def sections(page):
    """Each section's text, after the class of its coloured answer."""
    found = re.findall(r'<section id="(\w+)">(.*?)</section>', asyncio.run(page.page(None)).text, re.DOTALL)
    tags = r'<div class="card verdict (\w+)">|</?(?:code|bdi)>|<[^>]+>'
    return {id: " ".join(html.unescape(re.sub(tags, r" \1 ", body)).split()) for id, body in found}


def outcomes(count, failure=None, ago=0):
    return (Outcome(time.time() - ago, failure),) * count


@pytest.mark.parametrize("mode", ["serve", "shadow"])
def test_the_page_says_what_the_command_says(mode):
    day = Day(writer="writer")
    lines = verdict(waits_in_traces(day.traces(mode), "").comparisons[0])
    page = sections(live(requests_of(day, mode == "shadow"), shadow=mode == "shadow"))
    assert list(page)[1:5] == ["up", "failing", "verdict", "queue"]
    assert len(lines) >= 2 and page["verdict"] == "Are people better off? good " + " ".join(lines)


def test_a_backend_that_is_down_is_named():
    down = replace(REPLICA, url="http://127.0.0.1:2", up=False)
    assert "good outlen is up, and so are its 2 backends." in sections(live(replicas=(REPLICA, REPLICA)))["up"]
    assert re.search("doubt .* http://127.0.0.1:2 is down", sections(live(replicas=(REPLICA, down)))["up"])
    assert "bad outlen is up, but it has no backend" in sections(live(replicas=(down,)))["up"]


def test_failures_and_refusals_lead_the_page_and_are_no_waits():
    answered = requests_of(Day())
    failed = [finished(10**5 + 10 * n, 0, 0, "error") for n in range(60)]
    latest = outcomes(28) + outcomes(50, "the backend answered 500.") + outcomes(10, "the queue was full.")
    page, healthy = sections(live(answered + failed, outcomes=latest)), sections(live(answered))
    assert "bad 60 of 88 requests failed" in page["failing"]
    assert re.search("50 of them, the backend answered 500. For 10 of them, the queue was full", page["failing"])
    mean = re.search("Over 400 requests, their mean wait was .*? about", healthy["verdict"])[0]
    assert mean in page["verdict"] and "? good " in healthy["verdict"] and "? doubt " in page["verdict"]
    assert "nothing to judge" in sections(live(failed))["verdict"]


def test_an_old_failure_and_a_rare_one_are_no_alarm():
    assert "? good No request" in sections(live(outcomes=outcomes(60, "error", ago=3600)))["failing"]
    assert "? doubt 1 of 100" in sections(live(outcomes=outcomes(99) + outcomes(1, "error")))["failing"]


def test_a_configuration_that_was_refused_is_shown():
    assert re.search("doubt .* line 7: no such", sections(live(problem="outlen.toml, line 7: no such key."))["failing"])


def test_each_model_is_scored_on_its_own_predictions():
    old = [replace(each, output_tokens=1300 - each.output_tokens) for each in requests_of(Day(50))]
    just_switched = sections(live(old, model="toy:2"))["predictions"]
    assert "toy:2 (text). It is scored once" in just_switched and "toy:1 50 -1.00" in just_switched
    new = [finished(10**5 + 30 * n, 0, 10 + n, predictor="toy:2") for n in range(30)]
    assert re.search("toy:2 30 1.00 1.00 toy:1 50 -1.00", sections(live(old + new, model="toy:2"))["predictions"])


def test_those_who_still_wait_count():
    # Behind a first long answer, ten more are passed by forty short ones, and the page is read when those have ended.
    ended = [finished(0, 0, 1000), *(finished(11 + n / 10, 9 + n * 0.9, 50) for n in range(40))]
    waiting = tuple(view(1 + n, 59 - n, 1000) for n in range(10))
    page = sections(live(ended, waiting=waiting))
    assert "Over 51 requests" in page["verdict"] and "rose most for long answers" in page["details"]


def test_people_are_listed_before_jobs_each_with_its_reason(monkeypatch):
    monkeypatch.setattr(status, "WINDOW", 50)
    jobs = (view(client="nightly", served_as="job", priority="low"),) * 500
    title = view(client="ann", served_as="background", kind="title", reason="it is next for a slot")
    queue = sections(live(waiting=(*jobs, title)))["queue"]
    assert "(8 of 501) who why waited ann (a person's title), on m it is next for a slot" in queue
    assert queue.count("nightly (a job, low priority), on m people go first") == 7
    assert "This covers 50 requests" in sections(live(requests_of(Day())))["details"]


def test_long_names_keep_the_ends_that_tell_them_apart():
    llms = tuple(f"hf.co/somebody/A-Very-Long-Model-Name-Instruct-GGUF:{size}" for size in ("Q4_K_M", "Q8_0"))
    shown = sections(live(replicas=(replace(REPLICA, loaded=llms),)))["backends"]
    assert "GGUF:Q4_K_M" in shown and "GGUF:Q8_0" in shown and "Very-Long" not in shown


def test_viewers_share_one_rendering_off_the_event_loop(monkeypatch):
    threads, release = [], threading.Event()

    def render(*_, **__):
        threads.append(threading.current_thread())
        assert release.wait(60)
        return b"page"

    async def read(page):
        viewers = [asyncio.create_task(page.page(None)) for _ in range(5)]
        while not threads:
            await asyncio.sleep(0.01)
        viewers.pop(0).cancel()
        release.set()
        return [response.body for response in await asyncio.gather(*viewers)]

    monkeypatch.setattr(status, "render", render)
    assert asyncio.run(read(live(requests_of(Day(30))))) == [b"page"] * 4
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_whatever_leaves_a_client_without_an_answer_is_a_failure_with_its_true_cause():
    quick = {"proxy.outcomes.GAVE_UP_S": 0, "proxy.status.page._MAX_PAGE_AGE_S": 0}
    flags = "--slots", 1, "--max-queue", 1
    with Backend() as backend, Running("serve", "--backend", backend.url, *flags, constants=quick) as proxy:
        running, seen = proxy.send("/api/chat", chat("First")), backend.next()
        waiting = proxy.enqueue("/api/chat", chat("Second"))
        assert proxy.send("/api/chat", chat("Third")).answer().status == 429
        for typed in (False, True):
            if typed:
                waiting = proxy.enqueue("/api/generate", {"model": "m", "prompt": "def f(", "suffix": ")"})
            waiting.leave()
            until(lambda: proxy.get("/health").json["queue_depth"] == 0)
        seen.finish()
        running.answer()
        assert proxy.get("/api/tags", {"Host": "llm.example.org"}).status == 403
        assert proxy.send("/api/chat", chat("Hi"), {"X-Outlen-Priority": "urgent"}).answer().status == 400
        assert proxy.send("/api/chat", b"[" * 200 + b"]" * 200).answer().status == 400
        assert proxy.send("/outlen/predict", b"{}").answer().status == 400  # asks for no answer
        page = proxy.get("/outlen/").body.decode()
    assert "5 of 7 requests failed" in page and "llm.example.org" not in page
    for cause in ("queue was full", "gave up", "--allow-host", "bad_priority", "request_too_deep"):
        assert re.search(f"For 1 of them, [^\n]*{cause}", page)


def test_the_page_is_guarded_and_holds_no_prompt():
    def page_with(pattern):
        return until(lambda: re.search(pattern, (page := proxy.get("/outlen/")).body.decode()) and page, pattern)

    with Backend() as backend, Running("serve", "--backend", backend.url, "--domain", "chat", "--learn") as proxy:
        first = proxy.get("/outlen").body
        assert b"answered since outlen started" in first and b"learning the domain <code>chat</code>" in first
        assert f"{proxy.url}/outlen/" in proxy.log
        assert proxy.get("/outlen/", {"Host": "evil.example"}).status == 403
        due = int(re.search(rb"after (\d+) more", page_with("The next training").body)[1])
        failing = proxy.send("/api/chat", chat("a secret"), {"Authorization": "Bearer sk-secret"})
        seen = backend.next()
        during = page_with("<h3>Being answered")
        seen.reply({"error": "cannot read a secret"}, 400)
        failing.answer()
        served(proxy, backend)
        after = page_with(f"(?s)answered 400.*training starts after {due - 1} more.*This covers 1 request ")
        assert b"secret" not in during.body + after.body
        policy = after.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
