"""Telling clients apart, and their priorities."""

import stat

import pytest

from outlen.common.home import home
from outlen.errors import UsageError
from outlen.proxy.notices import Notices
from outlen.proxy.queue.clients import SECRET_FILE, Clients, load_secret

NOTICES = Notices(print, print)
KEY = {"Authorization": "Bearer sk-one"}


def label(headers, user=None, peer="127.0.0.1", secret=b"s"):
    return Clients(secret).identify(headers, user, peer).label


def test_clients_differ_by_key_user_and_address():
    labels = [
        label({}),
        label(KEY),
        label({"X-Api-Key": "sk-two"}),
        label(KEY, "ann"),
        label(KEY | {"X-OpenWebUI-User-Id": "7"}),
        label({}, "ann"),
        label({}, peer="10.0.0.5"),
    ]
    assert len(set(labels)) == len(labels)
    assert label(KEY) == label({"X-Api-Key": "sk-one"}, peer="10.0.0.5")
    assert label({"Authorization": "Bearer ollama"}, peer="::ffff:10.0.0.5") == label({}, peer="10.0.0.5")
    assert label({}, "\ud800")  # JSON can hold half a character


@pytest.mark.parametrize("sent", ["zoe@example.org", "ZOE@example.org"])
def test_an_e_mail_address_matches_in_any_case(sent):
    clients = Clients(b"s", ["user:Zoe@Example.org=low"])
    assert clients.identify({"X-OpenWebUI-User-Email": sent}, None, None).priority.name == "low"
    assert clients.identify({}, "zoey@example.org", None).priority.name == "normal"


def test_a_key_of_several_words_counts_whole():
    clients = Clients(b"s", ["key:the jobs key=low"])
    for header, priority in [("Bearer the jobs key", "low"), ("Bearer the agents key", "normal")]:
        assert clients.identify({"Authorization": header}, None, None).priority.name == priority
    assert label({"X-Api-Key": "the jobs key"}) == label({"Authorization": "bearer  the jobs key"})


def test_a_label_cannot_be_tested_without_the_homes_secret():
    secret = load_secret(NOTICES)
    assert secret == load_secret(NOTICES) and len(secret) >= 32
    assert stat.S_IMODE((home() / SECRET_FILE).stat().st_mode) == 0o600
    assert label(KEY, secret=secret) != label(KEY, secret=b"")


def test_a_home_that_cannot_be_written_costs_only_stable_labels(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / "file" / "home"))
    assert load_secret(NOTICES) != load_secret(NOTICES) and "labels change" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("priorities", "allow_high", "claim", "wanted"),
    [
        ([], [], "", "normal"),
        ([], [], " LOW", "low"),
        ([], [], "high", "normal"),
        ([], ["key:sk-other"], "high", "normal"),
        ([], ["key:sk-one"], "high", "high"),
        ([], ["*"], "high", "high"),
        (["key:sk-one=low"], [], "normal", "low"),
        (["address:10.0.0.5=high"], [], "", "high"),
        (["address:10.0.0.5=high"], [], "low", "low"),
        (["*=low", "user:a=b=high"], [], "", "high"),
        ([label(KEY) + "=low"], [], "", "low"),
    ],
)
def test_the_operator_decides_who_may_go_first(priorities, allow_high, claim, wanted):
    found = Clients(b"s", priorities, allow_high).identify(KEY | {"X-Outlen-Priority": claim}, "a=b", "10.0.0.5")
    assert found.priority.name == wanted


@pytest.mark.parametrize("rule", ["sk-secret=low", "key:sk-secret", "key:sk-secret=urgent", "address:sk-secret=low"])
def test_a_wrong_rule_is_explained_without_repeating_it(rule):
    with pytest.raises(UsageError, match="--priority") as raised:
        Clients(b"s", [rule])
    assert "sk-secret" not in str(raised.value)
