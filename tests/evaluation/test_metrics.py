import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kendalltau
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, log_loss, roc_auc_score

from outlen.evaluation import metrics
from outlen.evaluation.metrics import kendall_tau, known_classes, measure, tau_interval, tau_within


def noisy(rows, seed=0):
    rng = np.random.default_rng(seed)
    actual = rng.integers(0, 1500, rows)
    return (actual + rng.normal(0, 500, rows)).round(-2), actual


def test_tau_is_scipys_even_when_answers_stop_at_one_cap():
    predicted, actual = noisy(3000)
    capped = np.minimum(actual, 1000)
    assert kendall_tau(predicted, actual) == pytest.approx(kendalltau(predicted, actual)[0])
    assert kendall_tau(predicted, capped, capped == 1000) == pytest.approx(kendalltau(predicted, capped)[0])


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5), st.booleans()), max_size=20))
def test_tau_leaves_out_exactly_the_pairs_whose_shorter_answer_was_cut_off(rows):
    pairs = [sorted(pair, key=lambda row: row[1]) for pair in itertools.combinations(rows, 2)]
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairs if not (a[2] and a[1] < b[1])]
    scale = math.sqrt(sum(dx != 0 for dx, _ in steps) * sum(dy != 0 for _, dy in steps))
    wanted = sum(np.sign(dx * dy) for dx, dy in steps) / scale if scale else 0
    assert kendall_tau(*np.array(rows).reshape(-1, 3).T) == pytest.approx(wanted)


def test_class_metrics_are_scikit_learns():
    predicted, actual = noisy(500)
    chances, classes = np.random.default_rng(1).dirichlet([1, 1, 1], 500), known_classes(actual)
    found, ends = measure(actual, predicted, probabilities=chances), classes != 1
    assert found.pair_accuracy == pytest.approx(roc_auc_score(classes[ends] == 2, predicted[ends]))
    assert found.balanced_accuracy == pytest.approx(balanced_accuracy_score(classes, chances.argmax(1)))
    assert found.confusion == confusion_matrix(classes, chances.argmax(1)).tolist()
    assert found.log_loss == pytest.approx(log_loss(classes, chances))


def test_calibration_error_is_the_gap_between_promise_and_outcome():
    actual = [10] * 8 + [900] * 2
    assert measure(actual, actual, probabilities=[[0.8, 0, 0.2]] * 10).calibration_error == pytest.approx(0)
    assert measure(actual, actual, probabilities=[[0.5, 0, 0.5]] * 10).calibration_error == pytest.approx(0.2)


def test_a_cut_off_answer_counts_only_where_its_bound_settles_the_matter():
    found = measure(
        [100, 50, 900, 300],
        [110, 2000, 1000, 100],
        censored=[False, True, True, True],
        labels=[0, 2, 2, 0],
        p90=[200, 3000, 1500, 200],
    )
    assert found.class_rows == [1, 0, 1]
    assert found.confusion == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert (found.pair_accuracy, found.mae_tokens) == (1, 10)
    assert found.p90_coverage == 0.5  # the first is covered, and the last is known not to be


@pytest.mark.parametrize("actual", [[], [5], [5, 5, 5]])
def test_undefined_metrics_are_none(actual):
    found = measure(actual, range(len(actual)), probabilities=[[1, 0, 0]] * len(actual), p90=actual)
    assert found.tau is found.pair_accuracy is None
    json.dumps(vars(found), allow_nan=False)


def width(interval):
    return interval[1] - interval[0]


def test_copies_of_a_row_are_no_extra_evidence_when_grouped():
    predicted, actual = noisy(60)
    once = tau_interval(predicted, actual)
    copies = np.repeat(predicted, 9), np.repeat(actual, 9)
    assert once[0] < kendall_tau(predicted, actual) < once[1]
    assert tau_interval(*copies, groups=np.repeat(range(60), 9)) == pytest.approx(once)
    assert width(tau_interval(*copies)) < width(once) / 2


def test_subsampling_large_data_gives_the_same_interval(monkeypatch):
    predicted, actual = noisy(1500)
    whole = tau_interval(predicted, actual)
    monkeypatch.setattr(metrics, "RESAMPLE_ROWS", 200)
    assert tau_interval(predicted, actual) == pytest.approx(whole, abs=width(whole) / 8)


@pytest.mark.parametrize("cut_share", [0, 0.3])
def test_tau_within_is_the_mean_of_each_stratum_by_rows(cut_share):
    rng = np.random.default_rng(3)
    strata = rng.choice(["a", "b", "c", "d"], 400, p=[0.6, 0.2, 0.1, 0.1])
    predicted = rng.integers(0, 12, 400) + 5 * (strata == "b")
    actual, cut = predicted + rng.integers(0, 15, 400), rng.random(400) < cut_share
    predicted[strata == "c"] = 7  # a coin
    actual[strata == "d"] = 9  # nothing to order
    parts = [strata == name for name in "abc"]
    taus = [kendall_tau(predicted[part], actual[part], cut[part]) for part in parts]
    wanted = np.average(taus, weights=[part.sum() for part in parts])
    assert tau_within(predicted, actual, strata, cut) == pytest.approx(wanted)
    assert tau_within([1, 2], [1, 2], ["a", "b"]) is None
