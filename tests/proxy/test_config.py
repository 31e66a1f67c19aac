"""`serve --config`, as an operator uses it: written by hand, edited while serving, and broken."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest

from outlen.common.home import home
from outlen.proxy import server
from outlen.proxy.queue.clients import Clients
from outlen.scheduling.chains import Role
from support.proxy import Backend, Running, chat, exchange, until

KEY = "hunter2-of-the-batch"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture
def start(cli, tmp_path, monkeypatch):
    """Run the command on a file, as far as the start of the server."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def start(text, *flags):
        def serve(options, notices, config):
            start.options, start.clients = options, Clients(b"s", options.priority, options.allow_high)
            start.clients.use(config.at_start.rules)
            return SimpleNamespace(ended={}, recorder=None)

        monkeypatch.setattr(server, "serve", serve)
        (tmp_path / "outlen.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("serve", *flags, "--config", tmp_path / "outlen.toml")

    return start


def test_the_file_holds_options_and_flags_win(start, tmp_path):
    text = """\ufeffbackend = ["localhost:8081", "localhost:8082"]\r
        slots = 4
        max_queue = 9
        max-overtake = 5
        shadow = true
        record = "logs/t.jsonl"
        allow-host = "llm.example.org"
    """
    assert start(text, "--slots", 2).code == 0
    options = start.options
    assert (options.backend, options.allow_host) == (["localhost:8081", "localhost:8082"], ["llm.example.org"])
    assert (options.slots, options.max_queue, options.policy.max_overtake_s, options.shadow) == (2, 9, 5, True)
    assert options.record == tmp_path / "logs" / "t.jsonl"


def test_each_setting_comes_from_the_narrowest_client_that_gives_it(start):
    text = f"""
        [clients.everyone]
        label = "*"
        priority = "low"
        [clients.office]
        address = "10.0.0.0/8"
        priority = "normal"
        [clients.lab]
        address = ["10.1.0.0/16", "192.168.0.9"]
        role = "job"
        [clients.chat]
        key = "{KEY}"
        role = "person"
        allow-high = true
        [clients."José"]
        user = "José"
        priority = "high"
    """
    assert start(text, "--priority", "address:192.168.0.9=high").code == 0

    def found(headers, peer, user=None):
        client = start.clients.identify(headers, user, peer)
        return client.name, client.priority.name, client.role

    assert found({}, "127.0.0.1") == (None, "low", None)
    assert found({}, "::ffff:10.2.0.1") == ("office", "normal", None)
    assert found({"X-Outlen-Priority": "high"}, "10.1.0.1") == ("lab", "normal", Role.job)
    assert found({}, "192.168.0.9") == ("lab", "high", Role.job)
    assert found(BEARER | {"X-Outlen-Priority": "high"}, "10.1.0.1") == ("chat", "high", Role.person)
    assert found(BEARER | {"X-OpenWebUI-User-Name": "Jos%C3%A9"}, "::1") == ("José", "high", Role.person)
    other = start.clients.identify(BEARER, "someone", "::1")
    assert other.name == "chat/" + other.label.partition("/")[2]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (f"[clients.a]\nkey = {KEY}\n", 2, "not valid TOML"),
        (f'[clients.a]\nkey = "{KEY}', 2, "not valid TOML"),
        (f'[clients.a]\nkey = "{KEY}"\n[clients.a]\n', 3, "given twice"),
        ("[clients.Ann Lee]", 1, "needs quotes"),
        ('record = "C:\\Users\\me"', 1, "single quotes"),
        ('record = "C:\\outlen"', 1, "single quotes"),
        ("adapt = False", 1, "lower case"),
        ('[clients.a]\nkey = "${REPORT_KEY}"', 2, "not read from the environment"),
        ('[clients.a]\nuser = ["Lee, Ann", "*@example.org"]', 2, "no wildcard"),
        ('[clients.a]\nuser = "a@example.org; b@example.org"', 2, "as a list"),
        (f'[clients.a]\nkey = "other, {KEY}"', 2, "as a list"),
        (f'[clients.a]\nkey = [\n"x",\n"{KEY}",\n]\npriority = "{KEY}"\nrole = "job"', 6, "high, normal, low"),
        (f'# role\r\n[clients.a]\r\nkey = "{KEY}"\r\nrole = "background"\r\n', 4, "person, job"),
        (f'[clients.a]\nuser = "a"\nlabel = [\n"{KEY}",\n]\n\n', 3, "label must be"),
        (f'[clients.a]\naddress = "{KEY}"', 2, "IP address"),
        (f'[clients.a]\n{KEY} = "low"', 2, "no such setting"),
        (f'[clients]\n{KEY} = "low"', 2, "a table of its own"),
        (f'\n[clients.{KEY}]\nkey = "{KEY}"', 2, "is a key"),
        (f'\n[clients."the {KEY} one"]\nkey = "{KEY}"', 2, "is a key"),
        (f'[clients.a]\nkey = "{KEY}"\n[clients.b]\nkey = "Bearer {KEY}"', 4, "same key"),
        (f'[[clients]]\nkey = "{KEY}"', 1, "a table of its own"),
        (f'priority = ["key:{KEY}=low"]', 1, "belongs to a client"),
        (f'slots = 2\nlisten = "{KEY}"', 2, "HOST:PORT"),
        (f'backend = "ftp://me:{KEY}@host"', 1, "http(s) address"),
        (f'slots = "{KEY}"', 1, "whole number"),
        (f'retain = "{KEY}"', 1, "30d"),
        (f'variant = "{KEY}"', 1, "lexical19"),
        ('[clients.a]\nkey = "ollama"', 2, "Placeholders"),
        ('[clients.a]\nuser = "a"\npriorty = "low"', 3, "Did you mean priority?"),
        ('[clients.a]\nuser = "a"\nslots = 2', 3, "above the first client"),
        ("[clients.a]\nuser = 7", 2, "in quotes"),
        ('[clients.a]\npriority = "low"', 1, "needs a key"),
        ('[clients."a\\u001b"]\nuser = "a"', 1, "printable"),
        ("shadow = true\nslots = 0", 2, "slots"),
        ("ageing = nan", 1, "ageing"),
        ('shadow = "no"', 1, "true or false"),
        ("max-queue = 1\nmax_queue = 2", 2, "twice"),
        ("slots = 1\n# café".encode("cp1252"), 2, "UTF-8"),
        ("a = " + "[" * 5000, 1, "not valid TOML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_without_its_key(start, text, line, words):
    result = start(text)
    said = " ".join(result.err.split())
    assert result.code == 2 and f"line {line}: " in said and words in said
    assert KEY not in said + result.out


def save(file, text):
    """As editors do it: the file is moved away, and another takes its name."""
    file.with_suffix(".new").write_text(text)
    file.rename(file.with_suffix(".old"))
    file.with_suffix(".new").rename(file)


def test_edits_under_traffic_lose_nothing_and_a_bad_one_changes_nothing(tmp_path):
    file, traces, stop, statuses = tmp_path / "outlen.toml", tmp_path / "t.jsonl", threading.Event(), []
    with Backend() as backend:
        text = f'backend = "{backend.url}"\nrecord = "t.jsonl"\n[clients.batch]\nkey = "{KEY}"\npriority = "low"\n'
        file.write_text(text)
        with Running("serve", "--config", file, traces=traces, constants={"proxy.config.POLL_S": 0.1}) as proxy:

            def traffic():
                while not stop.wait(0.02):
                    pending = proxy.send("/api/chat", chat("Soup?"), BEARER)
                    backend.next().finish()
                    statuses.append(pending.answer().status)

            def served_as():
                trace = proxy.traces(len(statuses) + 2)[-1]
                return trace["client_name"], trace["priority"]

            def page():
                return proxy.get("/outlen/").body.decode()

            def logs(words):
                until(lambda: words in " ".join(proxy.log.split()), words)

            sender = threading.Thread(target=traffic, daemon=True)
            sender.start()
            assert served_as() == ("batch", "low")
            text = text.replace("batch]", "report]").replace('"low"', '"high"')
            save(file, text)
            until(lambda: served_as() == ("report", "high"), "the edit")

            save(file, text.replace(f'"{KEY}"', KEY))
            logs("line 4: This is not valid TOML")
            until(lambda: "line 4" in page(), "the refusal on the page")
            shown = page()
            file.write_text("\ufeff\r\n", "utf-8")
            logs("is empty")
            file.unlink()
            logs("Cannot read")
            assert served_as() == ("report", "high")

            file.write_text("slots = 3\n" + text + 'role = "job"\n')
            proxy.process.send_signal(signal.SIGHUP)
            logs("the change to slots takes a restart")
            assert proxy.traces(len(statuses) + 2)[-1]["served_as"] == "job"
            until(lambda: "takes a restart" in page(), "the notice on the page")

            stop.set()
            sender.join()
            proxy.terminate()
            assert proxy.result()["ok"] == len(statuses) == len(proxy.traces()) and set(statuses) == {200}
            assert len({trace["client"] for trace in proxy.traces()}) == 1
            assert KEY not in proxy.log + traces.read_text() + shown
    assert not any(KEY.encode() in path.read_bytes() for path in home().rglob("*") if path.is_file())


def test_sighup_without_a_file_ends_nothing_even_while_stopping():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a child inherits an ignored signal
    try:
        with Backend() as backend, Running("serve", "--backend", backend.url, env=os.environ) as proxy:
            proxy.process.send_signal(signal.SIGHUP)
            until(lambda: "SIGHUP changes nothing" in proxy.log or proxy.process.poll() is not None)
            exchange(proxy, backend, chat("Soup?"))
            proxy.terminate()
            until(lambda: os.kill(proxy.process.pid, signal.SIGHUP) or proxy.process.poll() is not None)
            assert proxy.result()["ok"] == 1
    finally:
        signal.signal(signal.SIGHUP, before)
