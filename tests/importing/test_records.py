"""Data in memory, periods, and the rows that `predict` and replay take."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from outlen.errors import OutlenError, UsageError
from outlen.importing.read import iter_traces, read_prompts
from outlen.importing.select import choose, select_traces
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.shape import Shape, shape_of
from outlen.traces.record import Trace, to_dict
from support.traces import assistant, jsonl, pairs, save, user

TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weigh it.", "parameters": {"a": 1}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weigh", "arguments": "{}"}}]}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    user("Hello"),
    assistant("An example with no count."),
    user("How heavy?"),
    CALL | {"output_tokens": 9},
    {"role": "tool", "content": "2 kg"},
    assistant("Two kilos.") | {"output_tokens": 4},
]
CONVERSATION = {"id": "c", "model": "cook", "tools": TOOLS, "messages": MESSAGES}


def test_a_frame_is_read_by_the_rules_of_a_file():
    frame = pd.DataFrame(
        {
            "Question": ["Soup?", None, "Stew?", "Pie?"],
            "completion_tokens": [12.0, 3.0, np.nan, 7.0],
            "max_tokens": pd.array([None, 1, 1, 64], dtype="Int64"),
            "think": np.array([True, False, False, False]),
            "score": np.array([np.nan, 1, 1, 0.5], dtype=np.float32),
        },
        index=pd.DatetimeIndex(["2026-03-14 09:30", None, None, None], name="timestamp"),
    )
    selection = select_traces(frame)
    soup, pie = selection.traces
    assert pairs(selection.traces) == [("Soup?", 12), ("Pie?", 7)]
    assert (soup.time, soup.max_tokens, soup.thinking, soup.extra) == ("2026-03-14T09:30:00.000Z", None, True, None)
    assert (pie.time, pie.max_tokens, pie.extra) == (None, 64, {"score": 0.5})
    assert "The DataFrame, row 2: skipped 1 row: no token count" in "\n".join(selection.notes)


def test_nested_messages_give_the_same_traces_however_they_come(tmp_path):
    expected = select_traces(save(tmp_path / "c.jsonl", jsonl(CONVERSATION))).traces
    assert pairs(expected) == [("How heavy?", 9), ("How heavy?", 4)]
    frame = pd.DataFrame([CONVERSATION | {"messages": np.array(MESSAGES, dtype=object)}])
    for data in (frame, [CONVERSATION], iter([CONVERSATION]), expected, map(to_dict, expected)):
        assert select_traces(data).traces == expected


@pytest.mark.parametrize("more", [{"status": "resolved"}, {"output_tokens": 13}, {"output_tokens": None}])
def test_counted_answers_win_over_what_the_row_says_of_them_all(more):
    assert [trace.output_tokens for trace in iter_traces([CONVERSATION | more])] == [9, 4]


def test_a_title_that_quotes_a_later_answer_is_kept_at_no_step():
    row = CONVERSATION | {"messages": [*MESSAGES, user("Sure?"), assistant("Yes, quite sure.") | {"output_tokens": 5}]}
    traces = iter_traces([row | {"title": "Yes, quite sure.", "team": "The night shift"}])
    assert [trace.extra for trace in traces] == [{"team": "The night shift"}] * 3


@pytest.mark.parametrize("data", [pd.DataFrame({"prompt": [], "output_tokens": []}), iter([]), {"prompt": ["a"]}, 3])
def test_empty_or_strange_data_never_falls_back_on_collected_traces(data):
    with pytest.raises(OutlenError, match=r"no rows were found|Give files, a DataFrame"):
        select_traces(data, "recipes")


def test_since_and_until():
    ages = {"old": timedelta(days=9), "new": timedelta(hours=1)}
    times = {name: (datetime.now(UTC) - age).isoformat() for name, age in ages.items()}
    times |= {"first": "2020-03-14T00:00:00Z", "last": "2020-03-14T23:59:59Z", "next": "2020-03-15T00:00Z", "": None}
    traces = [Trace(prompt=name, time=time, output_tokens=1) for name, time in times.items()]

    def chosen(**limits):
        return [trace.prompt for trace in choose(traces, None, (), **limits).traces]

    assert chosen(since="7d") == chosen(since=timedelta(days=7)) == ["new"]
    assert chosen(since="2w", until="1d") == ["old"]
    assert chosen(since="2020-03-14", until=date(2020, 3, 14)) == ["first", "last"]
    assert chosen(until="2020-03-14T03:00+02:00") == ["first"]
    assert "1 trace with no time" in choose(traces, None, (), since="7d").notes[-1]
    with pytest.raises(OutlenError, match="The newest is from"):
        chosen(since="1m")
    for limits in ({"since": "7"}, {"until": "soon"}, {"since": "1d", "until": "7d"}):
        with pytest.raises(UsageError):
            chosen(**limits)


def test_prompt_rows_have_the_request_and_shape_that_a_proxy_would_see():
    def fields(shape):
        # A trace spells out the kind that a shape leaves as None.
        return {name: getattr(shape, name) for name in Shape.__struct_fields__} | {"kind": shape.kind or "chat"}

    requests = [parse(CONVERSATION | {"messages": MESSAGES[:end]}) for end in (4, 6)]
    shapes = [fields(shape_of(request)) for request in requests]
    rows = list(read_prompts([CONVERSATION]))
    assert [row.request for row in rows] == requests
    assert [fields(row.shape) for row in rows] == shapes
    assert [fields(row.shape) for row in read_prompts(map(to_dict, iter_traces([CONVERSATION])))] == shapes
    assert next(read_prompts([{"prompt": "Why?"}])).shape == shape_of(parse({"prompt": "Why?"}))
