"""The status page in a real browser."""

import re

import pytest

from support.browser import browser
from support.proxy import Backend, Running, chat, served, until

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}"


@pytest.fixture
def watched(tmp_path):
    """A browser with the page of a `serve` open, at a phone's width."""
    with (
        browser(tmp_path / "profile") as tab,
        Backend() as backend,
        Running("serve", "--backend", backend.url, "--slots", 1) as proxy,
    ):
        tab.pretend(360)
        tab.open(proxy.url + "/outlen/")
        yield tab, proxy, backend


@pytest.mark.real
def test_the_page_fits_a_phone_and_a_desktop_in_light_and_dark(watched):
    tab, proxy, backend = watched
    for model in (MARKUP, "x" * 300):
        served(proxy, backend, chat("Hi", model))
    until(lambda: "This covers 2 requests" in tab.text, "the page to update itself")
    assert MARKUP in tab.text and tab.value("document.images.length") == 0
    for width in (360, 1200):
        for scheme, background in (("dark", "rgb(18, 23, 29)"), ("light", "rgb(245, 247, 250)")):
            tab.pretend(width, scheme)
            assert tab.value("getComputedStyle(document.body).backgroundColor") == background
            assert width - 20 <= tab.value("document.documentElement.scrollWidth") <= width
            assert tab.value("[...document.querySelectorAll('.table')].every(t => t.scrollWidth <= t.clientWidth)")
    asked = {event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")}
    assert asked - {"data:,"} == {proxy.url + "/outlen/"} and backend.idle
    assert not tab.heard("Log.entryAdded") and not tab.heard("Runtime.exceptionThrown")


@pytest.mark.real
def test_the_reader_keeps_their_place_and_their_selection(watched):
    tab, proxy, backend = watched
    tab.pretend(360, height=400)
    tab.value("document.getElementById('predictions').scrollIntoView()")
    tab.value("getSelection().selectAllChildren(document.querySelector('#verdict p'))")
    place = "document.getElementById('predictions').getBoundingClientRect().top"
    before = tab.value(place)
    requests = [proxy.send("/api/chat", chat(f"Question {n}")) for n in range(5)]
    until(lambda: tab.value("document.querySelectorAll('#queue tr').length") == 7, "the queue to be listed")
    assert tab.value(place) == pytest.approx(before, abs=1)
    for _ in requests:
        backend.next().finish()
    assert [each.answer().status for each in requests] == [200] * 5
    until(lambda: "This covers 5" in tab.text and "Being answered" not in tab.text, "the queue to empty")
    assert tab.value(place) == pytest.approx(before, abs=1)
    assert "nothing to judge" in tab.value("String(getSelection())")
    assert tab.value("document.querySelector('.held').id") == "verdict"
    proxy.process.kill()
    until(lambda: "outlen cannot be reached" in tab.text, "the page to notice")
    assert "What you see is from" in tab.text and "is up" not in tab.text and "This covers 5" in tab.text


@pytest.mark.real
def test_the_page_says_when_outlen_is_finishing_its_last_requests(watched):
    tab, proxy, backend = watched
    pending = proxy.send("/api/chat", chat("Hi"))
    seen = backend.next()
    until(lambda: "Being answered" in tab.text)
    proxy.terminate()
    # Only a connection that was open already can hear why, and a browser may have closed its own.
    until(lambda: "out of date" in tab.text, "the page to notice")
    assert re.search("told to stop. It has stopped, or|or be finishing its last requests", tab.text)
    seen.finish()
    assert pending.answer().status == 200
