"""Starting and stopping the proxy, with and without a queue."""

import pytest

from outlen.proxy.running import Listener
from support.proxy import (
    chat,
    recording,
    until,
)


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["recipes"], 2, "two values"),
        (["--slots", 0], 2, "--slots"),
        (["--ageing", "nan"], 2, "--ageing"),
        (["--redact"], 2, "--record"),
        (["--backend", "{url}/v1"], 2, "twice"),
        (["--backend", "ftp://localhost"], 2, "http(s)"),
        (["--model", "absent"], 1, "absent"),
    ],
)
def test_wrong_usage_of_serve(cli, backend, args, code, words):
    result = cli("serve", "--backend", backend.url, "--listen", ":0", *(str(a).format(url=backend.url) for a in args))
    assert result.code == code and words in result.err


@pytest.mark.parametrize("flags", [(), ("--domain", "chat")])
def test_the_next_step_names_only_a_domain_that_was_given(cli, monkeypatch, home, flags):
    monkeypatch.setattr(Listener, "run", lambda listener: setattr(listener.recorder, "written", 1))
    said = cli("collect-traces", "--backend", "127.0.0.1:1", "--listen", ":0", *flags).out
    assert said.endswith(f"Next: outlen train {' '.join(flags) or home / 'traces' / 'general' / 'traces.jsonl'}\n")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--listen", "nowhere"], "HOST:PORT"),
        (["--listen", "localhost:{port}"], "a port of its own"),
        (["--listen", ":0", "--retain", "soon"], "30d"),
        (["--listen", ":0", "--retain", "0d"], "every trace"),
        (["--listen", ":0", "--out", "traces.csv"], "JSON Lines"),
    ],
)
def test_wrong_usage_of_collect_traces(cli, backend, args, words):
    result = cli("collect-traces", "--backend", backend.url, *(arg.format(port=backend.port) for arg in args))
    assert result.code == 2 and words in result.err


def test_a_port_in_use(cli, proxy, backend):
    result = cli("collect-traces", "--backend", backend.url, "--listen", proxy.port)
    assert result.code == 1 and "the port is in use" in result.err


@pytest.mark.parametrize(("address", "warned"), [("0.0.0.0", True), ("::", True), ("::1", False)])
def test_listening_widely_is_warned_of(address, warned):
    from outlen.proxy.notices import Notices
    from outlen.proxy.running import _announce

    warnings = []
    _announce(address, [(address, 80)], [], Notices(print, warnings.append))
    assert any("--allow-host" in warning for warning in warnings) == warned


def test_sigterm_drains_and_flushes_and_a_second_signal_cuts_off(tmp_path):
    with recording(tmp_path) as (proxy, backend):
        finishing, first = proxy.send("/api/chat", chat("finishes")), backend.next()
        _stuck, second = proxy.send("/api/chat", chat("stuck")), backend.next()
        proxy.terminate()
        until(lambda: "Stopping after the 2" in proxy.log)
        first.finish()
        assert finishing.answer().status == 200
        with pytest.raises(ConnectionError):
            proxy.get("/")
        proxy.terminate()
        second.wait_for_disconnect()
        assert {"requests": 2, "ok": 1, "cancelled": 1, "recorded": 2, "lost": 0}.items() <= proxy.result().items()
        assert [trace["status"] for trace in proxy.traces()] == ["ok", "cancelled"]
