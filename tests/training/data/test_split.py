import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from outlen.model.graph.tokens import term_keys
from outlen.traces.grouping import families
from outlen.traces.record import Trace
from outlen.training.data import split
from outlen.training.data.examples import arrange
from outlen.training.fit.base import read_ranker
from outlen.training.settings import TrainOptions
from outlen.training.version import fit_version
from support.training import traffic


def held_out(traces, seed=0):
    family = np.array(families(traces))
    return family, *split.hold_out(traces, family, np.ones(len(traces), bool), 0.2, seed)


@given(
    st.lists(st.tuples(st.integers(0, 80), st.booleans(), st.none() | st.integers(0, 60)), min_size=1, max_size=90),
    st.integers(0, 9),
)
def test_neither_a_group_nor_a_prompt_straddles_a_split(rows, seed):
    traces = [
        Trace(prompt=f" PROMPT  {n}" if loud else f"prompt {n}", group=None if group is None else str(group))
        for n, loud, group in rows
    ]
    family, held, _ = held_out(traces, seed)
    sides = list(zip(held, split.folds(family, np.ones(len(traces), bool), seed), strict=True))
    for keys in ([n for n, _, _ in rows], [group for _, _, group in rows]):
        side_of = {}
        assert all(
            side_of.setdefault(key, side) == side for key, side in zip(keys, sides, strict=True) if key is not None
        )


def dated(origin):
    return [Trace(prompt=f"p{n}", origin=origin, time=f"2026-03-01T10:{n:02}:00Z") for n in range(50)]


def test_live_traffic_is_held_out_by_time_and_a_replay_is_not():
    _, held, how = held_out(dated("live"))
    assert (how, np.flatnonzero(held).tolist()) == ("time", list(range(40, 50)))
    _, held, how = held_out(dated("replay"))
    assert how == "grouped"
    assert held[:40].any()


def test_one_huge_conversation_stays_in_training():
    traces = [Trace(prompt=f"p{n}", group="big" if n < 150 else None) for n in range(200)]
    for seed in range(5):
        held = held_out(traces, seed)[1]
        assert (held[:150].sum(), held.sum()) == (0, 17)  # a third of the families


def test_each_source_is_a_fold():
    scored = np.array([True, True, True, False, False])
    fold = split.source_folds(np.array([0, 1, 2, 3, 1]), scored, ["a", "b", "a", "estimated", "wrapped"])
    assert fold[0] == fold[2] != fold[1] == fold[4]


def test_leaving_sources_out_limits_what_one_source_can_sway():
    sources = ["large"] * 160 + ["heavy"] * 4 + ["estimated"] * 4
    traces = [Trace(prompt=f"prompt {n}", source=source) for n, source in enumerate(sources)]
    settings = TrainOptions(leave_sources_out=True, source_weights={"heavy": 2.5})
    examples = arrange(traces, np.arange(168), np.arange(168) < 164, settings)
    assert examples.tree_weight.tolist() == [1] * 164 + [0] * 4
    # One source is in order and the other reversed. The first has 16 times the weight, and 4 times the say.
    target = np.arange(168.0)
    assert examples.tau(np.where(target < 160, target, -target), target) == pytest.approx((4 - 1) / 5)


@pytest.mark.parametrize("measured", [True, False])
def test_trees_get_a_copy_under_a_persona_only_if_its_original_was_measured(measured):
    traces = [Trace(prompt=f"prompt {n}", output_tokens=99, source="abcd"[n % 4]) for n in range(160)]
    traces += [Trace(prompt=f"{n} " * 300, output_tokens=99, source="abcd"[n % 4]) for n in range(160)]
    scored = (np.arange(320) >= 160) | measured  # only the short prompts are copied
    examples = arrange(
        traces, np.arange(320), scored, TrainOptions(leave_sources_out=True, augmentation={"persona": 9})
    )
    assert examples.tree_weight[320:].tolist() == [measured] * 9


def by_time(traces):
    return fit_version(traces, TrainOptions(split="time", base=None, trials=0, held_out=0))


def test_a_split_by_time_learns_requests_that_come_all_day():
    asks = {"zib the report": 20, "zub the report": 1500, "zob the report": 400}
    traces = [Trace(prompt=ask, output_tokens=asks[ask] + n, group=f"{ask} {n}") for n in range(40) for ask in asks]
    assert split.sufficiency(traces, "conversations").refusal and not split.sufficiency(traces, "time").refusal
    assert [one.label for one in by_time(traces).model().predict_many(list(asks))] == ["short", "long", "medium"]


@pytest.mark.parametrize("conversations", [1, 2, 3])
def test_a_word_needs_three_real_conversations_in_a_split_by_time(conversations):
    traces = [Trace(**row, group=f"chat {n % 6}") for n, row in enumerate(traffic(240))]
    for n in (n for n in range(240) if n % 6 < conversations):
        traces[n] = replace(traces[n], prompt=f"{traces[n].prompt} quillfeather", output_tokens=3000)
    assert split.stretches(traces, "time") is not None
    words = read_ranker(by_time(traces).files["request.onnx"]).words["utf8"]
    assert (term_keys(["quillfeather"])["quillfeather"] in words.keys) == (conversations == 3)


def test_varied_traffic_keeps_its_conversations_whole_under_either_policy():
    assert split.stretches([Trace(**row) for row in traffic(200)], "time") is None
