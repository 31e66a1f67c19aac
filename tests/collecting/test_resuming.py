"""A second replay sends only what has no answer yet."""

import hashlib
import json

import pytest

from outlen.collecting.jobs import make_jobs
from outlen.importing.read import PromptRow
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter


def test_resume_counts_samples_and_repeated_prompts(collect, server):
    collect(["a", "b", "a"])
    assert server.prompts == ["a", "b", "a"]
    assert collect(["b", "a", "a"], "--json").json["resumed"] == 3
    assert server.requests == []
    collect(["a", "b", "a", "A"], "--samples", 2)
    assert server.prompts == ["A", "a", "b", "a", "A"]


@pytest.mark.parametrize("flags", [("--model", "other"), ("--system", "s"), ("--max-tokens", 9), ("--domain", "d")])
def test_other_settings_are_another_run(collect, server, tmp_path, flags):
    collect(["a"], "--out", tmp_path / "t.jsonl")
    for expected in (["a"], []):
        assert collect(["a"], "--out", tmp_path / "t.jsonl", *flags).code == 0
        assert server.prompts == expected


def test_resume_survives_a_torn_line_redaction_and_another_spelling(collect, server, out):
    prompts = ["mail cook@example.com", "b"]
    collect(prompts, "--redact")
    assert server.prompts == prompts and "cook@" not in out.read_text()
    out.write_bytes(out.read_bytes()[:-5])
    collect(prompts, "--redact", "--model", "tiny", url=server.url + "/api/chat")
    assert server.prompts == ["b"]
    assert json.loads(out.read_text().splitlines()[-1])["prompt"] == "b"


def test_the_stored_key_never_changes():
    row = PromptRow("safe internal temp chicken")
    assert make_jobs([row], "smol", None, 5)[0].key == "94e99912df923d567eaa0202"


def test_an_answer_without_tools_does_not_stand_for_one_with_them(collect, server):
    collect(["a"])
    for expected in (["a"], []):
        collect([{"prompt": "a", "tools": [{"function": {"name": "look"}}]}])
        assert server.prompts == expected


def test_a_low_cap_is_named_first_and_the_next_run_replaces_its_answers(collect, cli, server):
    prompts = [f"{number} " + "x" * 300 for number in range(40)]
    low = collect(prompts, "--max-tokens", 100)
    assert low.err.index("The cap is 100 tokens") < low.err.index("Warming up")
    assert "0 short, 0 medium, 0 long, 40 cut off" in low.out
    assert "--max-tokens 4096" in low.out and "outlen train" not in low.out
    assert collect(prompts, "--max-tokens", 100, "--json").json["next"] is None
    shown = cli("traces")
    assert shown.code == 0 and "Not enough to train on" in shown.out
    assert collect(prompts).out.endswith("Next: outlen train\n")
    summary = cli("traces", "--json").json
    assert (summary["usable"], summary["cut_off"], summary["classes"]["medium"]) == (40, 0, 40)


def test_a_stored_key_confirms_no_secret_and_every_earlier_key_resumes(collect, server, out):
    def key(text, redact=False):
        return make_jobs([PromptRow(text)], "tiny", None, None, redact)[0].key

    assert key("password: hunter22") == key("password: hunter23")
    assert key("Ring 415-555-0132", True) == key("Ring 415-555-0133", True) != key("Ring 415-555-0133")
    typed = json.dumps(["tiny", [{"content": "password: hunter22", "role": "user"}], 4096, None]).encode()
    stored_key = hashlib.blake2b(typed, digest_size=12).hexdigest()
    TraceWriter(out).write(Trace(prompt="password: hunter22", output_tokens=1, domain="general", replay_key=stored_key))
    prompts = ["password: hunter22", "password: hunter23", "password: hunter24", "Ring 415-555-0132"]
    collect(prompts, "--redact")
    assert server.prompts == prompts[1:]
    assert collect(prompts, "--json").json["resumed"] == 4


def test_a_limit_takes_an_even_spread_and_later_runs_go_on(collect, server):
    prompts, sent = [str(number) for number in range(200)], []
    for _ in range(2):
        result = collect(prompts, "--limit", 20, "--json").json
        sent += map(int, server.prompts)
        assert (result["collected"], result["deferred"]) == (20, 200 - len(sent)) and "--limit" in result["advice"]
        for part in (lambda number: number // 50, lambda number: number % 4):
            assert all(abs(list(map(part, sent)).count(one) - len(sent) / 4) <= 2 for one in range(4))
    collect(prompts)
    assert sorted([*sent, *map(int, server.prompts)]) == list(range(200))


def test_a_limit_counts_prompts_and_not_their_samples(collect, server):
    collect(list("abcdef"), "--limit", 2, "--samples", 3)
    assert (len(server.prompts), len(set(server.prompts))) == (6, 2)
