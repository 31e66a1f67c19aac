import pytest

from outlen.traces.grouping import families, request_key
from outlen.traces.record import Trace, prompt_key
from support.training import save, traffic


def count(traces):
    return len(set(families(traces)))


def test_groups_link_through_shared_prompts():
    rows = [("a", "x"), ("b", "x"), (" B", "y"), ("c", "y"), ("d", None), ("e", "z")]
    assert families(Trace(prompt=prompt, group=group) for prompt, group in rows) == [0, 0, 0, 0, 1, 2]


def test_a_recurring_prompt_does_not_chain_conversations():
    chats = [Trace(prompt=prompt, group=f"c{n}") for n in range(9) for prompt in ("hi", f"Question {n}", "thanks")]
    repeats = [Trace(prompt="The same question", group=f"r{n}") for n in range(9)]
    assert (count(chats), count(repeats)) == (9, 1)


def test_the_same_words_after_different_histories_are_different_requests():
    later = [Trace(prompt="continue", group=f"c{n}", previous_answer_chars=100 + n) for n in range(2)]
    assert count(later) == len(set(map(request_key, later))) == 2
    assert request_key(Trace(prompt="Continue ", turn=1, context_chars=9)) == prompt_key("continue")


def grouped(rows, size):
    return [row | {"group": f"chat{n // size}"} for n, row in enumerate(rows)]


THANKS = [{"prompt": "thanks", "output_tokens": 9, "group": f"chat{n}"} for n in range(40)]
CUT_OFF = [row | {"finish_reason": "length"} for row in traffic(39)] + traffic(1, seed=1)


@pytest.mark.parametrize(
    ("rows", "trains"),
    [
        (grouped(traffic(60), 6), True),
        (grouped(traffic(60), 7), False),
        (CUT_OFF, False),
        (grouped(traffic(40), 1) + THANKS, True),
    ],
    ids=["10 groups", "9 groups", "cut off", "thanks"],
)
def test_traces_and_train_give_one_verdict(cli, tmp_path, rows, trains):
    file = save(tmp_path / "traces.jsonl", rows)
    summary, trained = cli("traces", file, "--json").json, cli("train", file, "--trials", 0, "--base", "none")
    assert summary["can_train"] == (trained.code == 0) == trains
    assert summary["verdict"] in trained.out + trained.err
