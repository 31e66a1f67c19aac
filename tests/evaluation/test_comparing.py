"""Models beside one another, LLMs apart from one another, and the newest traces beside the older ones."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import kendalltau

from outlen.evaluation.assess import assess
from outlen.evaluation.comparison import difference
from outlen.evaluation.drift import recent_change
from outlen.evaluation.predictions import open_model, predict_alike, predict_traces
from outlen.importing.select import choose
from outlen.traces.record import Trace
from outlen.training.settings import TrainOptions
from outlen.training.version import fit_version
from outlen.zoo.manifest import Scales
from support.evaluation import mark_trained, toy_traces, write_traces
from support.toy import toy_version

START = datetime(2026, 3, 1, tzinfo=UTC)


def test_models_are_compared_on_the_rows_that_none_was_trained_on(cli, tmp_path):
    traces = toy_traces(130)
    good, bad = toy_version(tmp_path / "good"), toy_version(tmp_path / "bad", slope=-10, offset=1400)
    mark_trained(good, traces[:20])
    mark_trained(bad, traces[10:30])
    file = write_traces(tmp_path / "t.jsonl", traces)
    found = cli("evaluate", good, file, "--against", bad, "--against", good, "--json").json
    tau = kendalltau([len(t.prompt) for t in traces[30:]], [t.output_tokens for t in traces[30:]])[0]
    worse, same = found["comparisons"]
    assert found["rows"] == worse["metrics"]["rows"] == 100
    assert (worse["better"], worse["difference"]["tau"]) == (True, pytest.approx(2 * tau))
    low, high = worse["difference"]["intervals"]["tau"]
    assert low < 2 * tau < high and worse["difference"]["intervals"]["mae_tokens"][1] < 0
    # Paired: two separate intervals would each be about 0.1 wide.
    assert (same["better"], same["difference"]["intervals"]["tau"]) == (None, [0, 0])
    assert "Orders worse than" in cli("evaluate", bad, file, "--against", good).out


def test_a_difference_shows_which_model_has_the_right_level(tmp_path):
    models = [open_model(toy_version(tmp_path / f"{slope}", slope=slope)) for slope in (10, 20)]
    found = difference(*predict_alike(models, toy_traces(100, noise=0, factor=2)), resamples=40)
    assert (found.tau, found.level_error) == (0, pytest.approx(np.log(2)))
    few = difference(*predict_alike(models, toy_traces(100, group=lambda n: f"{n % 4}")), resamples=40)
    assert few.intervals["level_error"] is None


def test_knowing_which_llm_is_wordy_is_not_better_than_prompt_length(tmp_path):
    model = open_model(toy_version(tmp_path / "toy", scales=Scales(llm={"wordy": 30})))
    terse = toy_traces(150, model=lambda n: "terse:latest" if n % 2 else "terse")
    wordy = [replace(t, prompt=t.prompt.replace("q", "w")) for t in toy_traces(100, seed=1, factor=30, model="wordy")]
    found = assess(predict_traces(model, terse + wordy), resamples=40)
    taus = [kendalltau([len(t.prompt) for t in part], [t.output_tokens for t in part])[0] for part in (terse, wordy)]
    assert found.metrics.tau_within_llm == pytest.approx(np.average(taus, weights=[150, 100]))
    assert found.metrics.tau_gain > 0.3 and found.verdict.better_than_prompt_length is False
    assert [part.rows for part in found.breakdown["llm"].parts] == [150, 100]
    assert assess(predict_traces(model, terse), resamples=2).metrics.tau_within_llm is None


def five_days(last_day=lambda tokens: tokens, seed=0, rows=1000, **fields):
    """Long prompts get short answers, as the `inverted` model predicts."""
    rng, traces = np.random.default_rng(seed), []
    for n, trace in enumerate(toy_traces(rows, seed=seed, **fields)):
        tokens = (1400 - 10 * len(trace.prompt)) * rng.lognormal(-0.08, 0.4)
        time = START + timedelta(days=5 * n / rows)
        tokens = last_day(tokens) if time.day == 5 else tokens
        traces.append(replace(trace, output_tokens=round(tokens), time=time.isoformat()))
    return traces[::-1]


@pytest.fixture
def inverted(tmp_path):
    return toy_version(tmp_path / "toy", slope=-10, offset=1400)


def change(folder, traces):
    return recent_change(predict_traces(open_model(folder), traces), np.arange(len(traces)), resamples=40)


def test_lengths_that_doubled_on_the_last_day_are_noticed(cli, tmp_path, inverted):
    file = write_traces(tmp_path / "t.jsonl", five_days(lambda tokens: 2 * tokens, rows=500))
    found = cli("evaluate", inverted, file, "--json").json
    recent, verdict = found["recent"], found["verdict"]
    assert found["metrics"]["length_ratio"] < 1.3  # the whole period hides it
    assert verdict["drifted"] is verdict["retrain"] is True
    assert abs(datetime.fromisoformat(recent["since"]) - (START + timedelta(days=4))) < timedelta(hours=2)
    assert recent["metrics"]["length_ratio"] == pytest.approx(2, rel=0.1)
    assert f"--since {recent['since']}" in verdict["lines"][2]
    assert len(choose(file, None, (), since=recent["since"]).traces) == recent["metrics"]["rows"]
    assert cli("evaluate", inverted, file, "--until", "2026-03-04", "--json").json["verdict"]["retrain"] is False


def test_shorter_answers_and_a_lost_order_are_noticed_too(inverted):
    assert "Answers are 0.5" in change(inverted, five_days(lambda tokens: 0.53 * tokens)).changes[0]
    rng = np.random.default_rng(0)
    (line,) = change(inverted, five_days(lambda _: rng.uniform(100, 1800))).changes
    assert line.startswith("Tau is")


def test_steady_traffic_a_recovery_and_a_sorted_replay_are_no_change(inverted):
    assert [change(inverted, five_days(seed=seed)) for seed in range(10)] == [None] * 10
    assert change(inverted, five_days(lambda tokens: 1.15 * tokens)) is None
    recovered = [replace(t, output_tokens=2 * t.output_tokens) for t in five_days(lambda tokens: tokens / 2)]
    assert change(inverted, recovered) is None
    assert change(inverted, five_days(lambda tokens: 2 * tokens, origin="replay")) is None
    looping = Trace(prompt="again", output_tokens=400_000, time="2026-03-06T00:00:00Z")
    assert change(inverted, [*five_days(), looping]) is None


def test_a_recurring_prompt_is_left_out_only_after_the_history_that_was_trained_on():
    def chats(first):
        return [
            Trace(prompt="continue", group=f"{size}", earlier_answers=1, previous_answer_chars=size, output_tokens=size)
            for size in range(first, 2000, 20)
        ]

    model = fit_version(chats(100), TrainOptions(base=None, trials=0, held_out=0)).model()
    found = predict_traces(model, chats(100) + chats(110))
    assert found.traces == chats(110)
    assert found.metrics().tau > 0.8  # so the model was given more than the prompt
