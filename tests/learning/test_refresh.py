import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, cycle
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import outlen
from outlen.errors import OutlenError
from outlen.learning import background, candidate, recent, refresh
from outlen.learning.attempts import State, read_state, state_dir, write_state
from outlen.learning.candidate import at_latest_level
from outlen.learning.judging import CALIBRATION_MARGIN, judge
from outlen.learning.recent import Mark, latest, read_recent, split
from outlen.learning.refresh import RefreshOptions
from outlen.release.promotion import rollback
from outlen.traces.record import Trace, from_dict
from outlen.traces.store import TraceWriter, default_file
from outlen.zoo.publish import mark_registered
from outlen.zoo.resolve import writable_zoo
from support.toy import toy_version
from support.training import ASKS, mean_expected, traffic
from support.zoo import add, faulty_web, tree

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
_clock = count(int(datetime.now(UTC).timestamp()) - 86400)


def dated(rows):
    return [from_dict(row | {"time": datetime.fromtimestamp(next(_clock), UTC).isoformat()}) for row in rows]


def record(traces, file=None):
    TraceWriter(file or default_file("chat")).write_many(traces)
    return traces


@pytest.fixture
def logged(monkeypatch):
    """In place of MLflow, whose first start takes seconds."""
    outcomes = []
    monkeypatch.setattr(refresh, "log_attempt", lambda domain, tags, *_: outcomes.append(tags["outcome"]))
    return outcomes


def test_until_leaves_out_later_traces(cli, logged):
    rows = record(dated(traffic(25)))
    assert cli("refresh", "--domain", "chat", "--until", rows[10].time, "--json").json["traces"] == 10


def test_it_learns_once_rests_and_respects_a_rollback(cli, home, logged):
    rows = record(dated(traffic(200)))
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(refresh.refresh, [RefreshOptions(domain="chat")] * 2))
    won, idle = sorted(both, key=lambda attempt: attempt.outcome)
    assert (won.outcome, won.model, won.comparison.order) == ("promoted", "chat:1", "better")
    assert (idle.outcome, idle.model) == ("waiting", "chat:1") and "Nothing is new" in idle.reason
    model = outlen.load("chat@production")
    assert model.trained_on(rows) == [True] * 160 + [False] * 40
    assert not list((home / "zoo").rglob("*.hashes"))
    assert model.manifest.metrics[model.variant]["tau"] == pytest.approx(won.comparison.candidate.tau)

    with faulty_web(home / "zoo") as server:  # every file of a new version gets through the cache
        assert cli("zoo", "pull", "chat", "--zoo", server.url, "--out", home / "pulled").code == 0
    assert tree(home / "pulled") == tree(model.path) and "request.weights" in tree(model.path)

    assert cli("zoo", "rollback", "chat", "--json").json["version"] is None
    record(dated(traffic(60, seed=1)))
    paused = cli("refresh", "--domain", "chat", "--json").json
    assert paused["outcome"] == "paused" and paused["model"].startswith("bundled/general:")
    resumed = cli(*paused["reason"].rpartition(": outlen ")[2].split())
    assert "Promoted chat:2" in resumed.out and "outlen zoo rollback chat" in resumed.out
    assert "order is better" in cli("zoo", "history", "chat").out
    assert logged == ["promoted", "promoted"]


def test_a_model_that_learnt_the_wrong_thing_is_not_published(cli, tmp_path, logged):
    add(None, tmp_path / "right", alias="production", name="chat", created="2020-01-01")
    rows = traffic(200)
    wrong = [row | {"output_tokens": 600 - 10 * len(row["prompt"])} for row in rows[:160]]
    record(dated(wrong + [row | {"output_tokens": 10 * len(row["prompt"])} for row in rows[160:]]))
    done = cli("refresh", "--domain", "chat", "--json").json
    assert (done["outcome"], done["comparison"]["order"], logged) == ("kept", "worse", ["kept"])
    assert outlen.load("chat").version == 1


@pytest.mark.parametrize("kind", ["the same few requests", "three long conversations"])
def test_repetitive_traffic_is_learnt_and_leaves_rows_to_compare_on(logged, kind):
    rows = traffic(240)
    if kind == "the same few requests":
        rows = [
            row | {"prompt": f"{row['prompt'][:3]} the daily report", "group": f"g{at}"} for at, row in enumerate(rows)
        ]
    else:
        rows = [row | {"group": f"g{at % 3}", "turn": at + 2, "earlier_answers": at + 1} for at, row in enumerate(rows)]
    record(dated(rows[:200]))
    done = refresh.refresh(RefreshOptions(domain="chat"))
    assert (done.outcome, done.comparison.rows) == ("promoted", 40) and done.comparison.candidate.tau > 0.5
    newer = record(dated(rows[200:]))
    assert split(latest(read_recent("chat").traces), outlen.load("chat")).compared == newer


def test_a_rare_word_of_one_conversation_gets_no_weight_in_repetitive_traffic(logged):
    rows = [row | {"group": f"g{at % 6}"} for at, row in enumerate(traffic(240))]
    for row in rows[::6]:
        row |= {"prompt": f"{row['prompt']} quillfeather", "output_tokens": 3000}
    record(dated(rows))
    assert refresh.refresh(RefreshOptions(domain="chat")).outcome == "promoted"
    model = outlen.load("chat@production")
    assert "zub" in repr(model.explain("zub quillfeather"))
    assert "quillfeather" not in repr(model.explain("zub quillfeather"))


@pytest.mark.parametrize("learning", [False, True])
def test_traces_dated_next_year_are_not_the_newest(logged, learning):
    next_year = (datetime.now(UTC) + timedelta(days=365)).isoformat()
    record([from_dict(row | {"time": next_year}) for row in traffic(60, 1, {"zib": 1000})])
    record(dated(traffic(300, 2, {"zib": 5, "zob": 40})))
    assert refresh.refresh(RefreshOptions(domain="chat", learning=learning)).outcome == "promoted"
    assert mean_expected(outlen.load("chat@production"), traffic(50, 3, {"zib": 5})) < 20
    newer = record(dated(traffic(120, 4)))
    found = read_recent("chat")
    assert split(found, outlen.load("chat@production")).compared[-40:] == newer[-40:]


def test_a_future_time_in_what_was_stored_does_not_stop_learning(winning, toy):
    winning()
    future = Mark(time.time() + 365 * 86400, total=10_000)
    write_state("chat", State(marks=dict.fromkeys(read_state("chat").marks, future)))
    assert winning().outcome == "promoted"
    rows = dated(traffic(200))
    model = toy(created="2020-01-01", training={"refresh": asdict(future)})
    assert split(latest(rows), model).compared == rows[160:]


def test_a_recent_doubling_is_learnt_although_most_traces_are_older(logged):
    record(dated(traffic(300) + traffic(120, 1, {ask: 2 * tokens for ask, tokens in ASKS.items()})))
    assert refresh.refresh(RefreshOptions(domain="chat")).outcome == "promoted"
    assert mean_expected(outlen.load("chat"), traffic(50, 2, {"zob": 1})) == pytest.approx(800, rel=0.2)


def sized(factor=1.0, rows=200, seed=0, **fields):
    """Answers that the toy model predicts, but for noise and the factor."""
    rng = random.Random(seed)
    sizes = [rng.randint(5, 100) for _ in range(rows)]
    return [
        Trace(prompt=f"{at:03}".ljust(n, "x"), output_tokens=round(10 * n * factor * rng.uniform(0.8, 1.2)), **fields)
        for at, n in enumerate(sizes)
    ]


@pytest.fixture
def toy(tmp_path):
    names = count()
    return lambda **shape: outlen.load(toy_version(tmp_path / f"toy{next(names)}", **shape))


def test_only_the_llm_whose_level_changed_is_rescaled(toy):
    steady, changed = sized(model="a"), sized(rows=140, model="b") + sized(3, 60, 1, model="b")
    assert at_latest_level(steady, toy(), lambda _: toy()) is None
    rows = at_latest_level([row for pair in zip(steady, changed, strict=True) for row in pair], toy(), lambda _: toy())
    assert rows[::2] == steady and rows[1::2][140:] == changed[140:]
    assert rows[1].output_tokens == pytest.approx(3 * changed[0].output_tokens, rel=0.05)


def test_a_level_counts_unless_the_learner_corrects_it(toy):
    right, low = toy(), toy(slope=4)
    assert judge(right, low, sized()).wins and not judge(low, right, sized()).wins
    assert not judge(right, right, sized()).wins
    assert judge(right, low, sized(), earlier=sized(seed=1)).calibration == "same"
    assert not judge(toy(slope=-1, offset=580), low, sized()).wins  # a better level does not pay for a worse order


def test_a_cap_is_not_held_against_a_model_and_errors_do_not_cancel(toy):
    capped = [
        replace(row, max_tokens=300, output_tokens=300, finish_reason="length") if row.output_tokens > 300 else row
        for row in sized()
    ]
    assert judge(toy(), toy(), capped).present.calibration_error < 0.05
    mixed = sized(1.5, model="a") + sized(0.5, model="b")
    assert judge(toy(), toy(), mixed).present.calibration_error == pytest.approx(0.5, abs=0.05)


def test_the_newest_rows_are_compared_and_new_conversations_stay_whole(toy, monkeypatch):
    rows = dated(row | {"group": f"g{at // 7}"} for at, row in enumerate(traffic(300)))
    monkeypatch.setattr(recent, "WINDOW", 200)
    found = split(latest(random.Random(0).sample(rows, len(rows))), toy(created="2020-01-01"))
    assert found.compared == rows[260:] and found.training == rows[100:259]


@pytest.fixture
def winning(monkeypatch, tmp_path, toy, logged):
    """Refreshes at once, with a new toy model that always wins. `meanwhile` is called while it trains."""
    slopes = count(20)
    verdict = judge(toy(), toy(slope=4), sized())
    monkeypatch.setattr(refresh, "judge", lambda *_: verdict)
    monkeypatch.setattr(candidate, "scored_files", lambda trained, _: tree(trained.model().path))

    def run(meanwhile=lambda: None, **options):
        def train(*_):
            meanwhile()
            model = toy(name="chat", slope=next(slopes), created="2020-01-01")
            return SimpleNamespace(model=lambda _=None: model, hashes=None)

        monkeypatch.setattr(candidate, "train_candidate", train)
        record(dated(traffic(100)))
        return refresh.refresh(RefreshOptions(domain="chat", **options))

    return run


def test_no_number_of_promotions_deletes_a_version(winning):
    assert [winning().model for _ in range(12)] == [f"chat:{n}" for n in range(1, 13)]
    assert [outlen.load(f"chat:{n}").predict("x").expected_tokens for n in range(1, 13)] == list(range(20, 32))


@pytest.mark.parametrize("shared", [False, True])
def test_it_starts_from_the_bundled_model_whatever_the_zoo_holds(tmp_path, monkeypatch, shared):
    if shared:
        monkeypatch.setenv("OUTLEN_ZOO", str(tmp_path / "shared"))
    add(None, tmp_path / "own", name="general")
    record(dated(traffic(5)))
    assert refresh.refresh(RefreshOptions(domain="chat")).model.startswith("bundled/general:")


@pytest.mark.parametrize("earlier", [0, 1])
def test_an_alias_that_someone_moved_meanwhile_stays(winning, tmp_path, earlier):
    for _ in range(earlier):
        winning()
    done = winning(lambda: add(None, tmp_path / "chosen", alias="production", name="chat", slope=7))
    assert done.outcome == "kept" and "Someone moved chat@production" in done.reason
    assert outlen.load("chat@production").predict("x").expected_tokens == 7


def test_a_rollback_during_training_stands_although_the_alias_is_back_where_it_was(winning, tmp_path):
    def promote_and_roll_back():
        add(None, tmp_path / "tried", alias="production", name="chat", slope=7)
        rollback("chat", "production")

    winning()
    assert winning(promote_and_roll_back).outcome == "kept"
    assert outlen.load("chat@production").version == 1


def test_a_model_that_cannot_be_compared_with_is_not_replaced_unasked(winning, cli, home):
    winning()
    for file in (home / "zoo/chat/1").glob("*.onnx"):
        file.write_bytes(b"")
    paused = winning()
    assert paused.outcome == "paused" and "cannot be loaded" in paused.reason
    assert "Promoted chat:2" in cli(*paused.reason.rpartition(": outlen ")[2].split()).out


def test_a_second_deployment_stops_until_it_takes_over(winning, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLEN_ZOO", str(tmp_path / "shared"))

    def refresh_in(home, **options):
        monkeypatch.setenv("OUTLEN_HOME", str(tmp_path / home))
        return winning(**options)

    assert refresh_in("first").model == "chat:1"
    assert refresh_in("second", resume=True).outcome == "paused"
    assert refresh_in("first").model == "chat:2"
    stopped = refresh_in("second")
    assert (stopped.outcome, stopped.model) == ("paused", "chat:2") and "Another deployment" in stopped.reason
    assert "Promoted chat:3" in cli(*stopped.reason.rpartition(": outlen ")[2].split()).out
    assert [refresh_in(home).outcome for home in ("first", "second")] == ["paused", "promoted"]
    assert [rollback("chat", "production").version for _ in range(2)] == [3, 2]


@pytest.mark.parametrize("start", ["bundled/general", "toy", "folder"])
@pytest.mark.parametrize("remote", [False, True])
def test_followers_go_back_when_the_first_promotion_is_rolled_back(winning, tmp_path, home, start, remote):
    add(None, tmp_path / "start", created="2020-01-01")
    before = "toy:1" if start == "toy" else outlen.load("bundled/general").found.ref
    winning(start=str(tmp_path / "start") if start == "folder" else start)
    with faulty_web(home / "zoo") as server:
        follow = partial(outlen.follow, "chat@production", zoo=server.url if remote else None, interval=None)
        follower = follow()
        rollback("chat", "production")
        assert follower.refresh() and follower.error is None
        assert follower.model.found.ref == follow().model.found.ref == before
        winning(resume=True)
        assert follower.refresh() and follower.model.found.ref == "chat:2"
    with pytest.raises(OutlenError, match="no alias 'staging'"):
        outlen.follow("chat@staging")


def test_only_its_own_domain_is_read_from_a_shared_file(tmp_path):
    own, unmarked = dated(traffic(3, domain="chat")), dated(traffic(2, 1))
    record([*own, *dated(traffic(5, 2, domain="code")), *unmarked], tmp_path / "shared.jsonl")
    assert read_recent("chat", file=str(tmp_path / "shared.jsonl")).traces == own + unmarked


def test_a_replays_cut_off_answer_gives_way_to_a_finished_one():
    asked = {"prompt": "Plan a dinner", "origin": "replay"}
    cut = asked | {"output_tokens": 16, "max_tokens": 16, "finish_reason": "length"}
    rows = record(dated([cut, asked | {"output_tokens": 400, "finish_reason": "stop"}]))
    assert read_recent("chat").traces == rows[1:]


def test_what_a_killed_refresh_left_is_cleared_even_if_nothing_is_new(winning, home):
    winning()
    left = [state_dir("chat") / ".outlen-partial-1", state_dir("chat") / "candidate", home / "zoo/.outlen-partial-2"]
    for folder in left:
        folder.mkdir()
        (folder / "text.onnx").write_bytes(b"half")
    assert refresh.refresh(RefreshOptions(domain="chat")).outcome == "waiting"
    assert not any(folder.exists() for folder in left)


def test_a_gain_in_calibration_within_sampling_error_is_no_win(toy):
    def answers(rows):  # the same mean as `sized`, with a wider spread
        factors = cycle([0.6, 0.6, 1.8])
        return [replace(row, output_tokens=round(row.output_tokens * next(factors))) for row in sized(rows=rows)]

    few, many = (judge(toy(), toy(slope=8), answers(rows)) for rows in (40, 1000))
    assert few.present.calibration_error - few.candidate.calibration_error > CALIBRATION_MARGIN
    assert (few.calibration, few.wins) == ("same", False)
    assert (many.calibration, many.wins) == ("better", True)


def test_a_learning_file_past_its_size_loses_its_older_recorded_half(monkeypatch):
    file, imported = background.learn_file("chat"), Trace(prompt="old", output_tokens=1, time="2020-01-01T00:00:00Z")
    rows = record([imported, *dated(traffic(100, origin="live"))], file)
    assert background.trim(file) is None
    monkeypatch.setattr(background, "MAX_BYTES", file.stat().st_size - 1)
    said = background.trim(file)
    left = read_recent("chat").traces
    assert left[0] == imported and 45 < len(left) < 55 and left[1:] == rows[1 - len(left) :]
    assert f"Deleted {len(rows) - len(left)} old traces" in said


def test_a_full_disk_is_a_failed_attempt_that_is_tried_again(cli, monkeypatch, logged):
    record(dated(traffic(200)))
    monkeypatch.setattr(refresh, "MIN_FREE_BYTES", shutil.disk_usage(default_file("chat")).total)
    for _ in range(2):
        result = cli("refresh", "--domain", "chat")
        assert result.code == 1 and "are free" in result.err
    assert logged == ["failed", "failed"]


@pytest.mark.parametrize("period", [("--since", "7d"), ("--until", "1h")])
def test_undated_traces_that_a_period_leaves_out_are_counted(cli, period):
    record([*dated(traffic(5)), *map(from_dict, traffic(7, 1))])
    result = cli("refresh", "--domain", "chat", *period, "--json")
    assert result.json["traces"] == 5 and "Left out 7 traces with no time" in result.err


def test_a_failing_mlflow_moves_nothing_and_the_advice_fits_a_refresh(winning, tmp_path, monkeypatch):
    winning()
    mark_registered(writable_zoo(None), "chat")
    with faulty_web(tmp_path) as server:  # answers, but is no MLflow
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        done = winning()
    assert done.outcome == "failed" and "Refresh again" in done.reason and "--no-register" not in done.reason
    assert outlen.load("chat@production").found.ref == "chat:1"


def test_too_little_is_said_and_is_no_failure(cli, logged):
    assert "no traces for 'recipes'" in cli("refresh", "--domain", "recipes").err  # and not the bundled sample
    assert cli("refresh", "--domain", "general").code == cli("refresh", "--domain", "a", "--since", "soon").code == 2
    record(dated(traffic(45)))
    assert cli("refresh", "--domain", "chat", "--json").json["unfit"]
    assert "since 1h" in cli("refresh", "--domain", "chat", "--since", "1h").out and not logged
