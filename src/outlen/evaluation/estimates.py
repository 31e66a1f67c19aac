"""Metrics with intervals."""

from outlen.evaluation.metrics import RESAMPLES, Ints, Metrics, bootstrap
from outlen.evaluation.predictions import Predictions
from outlen.evaluation.records import Baseline, Estimates

_ORDERING = ("tau", "tau_within_llm", "pair_accuracy")
_OTHERS = ("mae_tokens", "median_error_tokens", "bias_tokens", "balanced_accuracy", "p90_coverage", "length_ratio")


def estimate(
    predictions: Predictions, rows: Ints, family: Ints, seed: int = 0, resamples: int = RESAMPLES
) -> tuple[Estimates, Baseline]:
    """The model and prompt length on some of the rows. `family` has an entry for every row of `predictions`."""

    def statistics(drawn: Ints) -> dict[str, float | None]:
        own = predictions.metrics(rows[drawn], probabilities=False)
        length = predictions.prompt_length_metrics(rows[drawn])
        found = {name: getattr(own, name) for name in (*_ORDERING, *_OTHERS)} | _gains(own, length)
        return found | {f"baseline_{name}": getattr(length, name) for name in _ORDERING}

    intervals = bootstrap(statistics, len(rows), family[rows], seed, resamples)
    own, length = predictions.metrics(rows), predictions.prompt_length_metrics(rows)
    theirs = {name: intervals.pop(f"baseline_{name}") for name in _ORDERING}
    gains = _gains(own, length)
    return (
        Estimates(
            **vars(own),
            tau_gain=gains["tau_gain"],
            tau_within_llm_gain=gains["tau_within_llm_gain"],
            intervals=intervals,
        ),
        Baseline(length.tau, length.tau_within_llm, length.pair_accuracy, theirs),
    )


def _gains(own: Metrics, length: Metrics) -> dict[str, float | None]:
    # A baseline with no order to offer is as good as a coin.
    pairs = {"tau_gain": (own.tau, length.tau), "tau_within_llm_gain": (own.tau_within_llm, length.tau_within_llm)}
    return {name: None if ours is None else ours - (theirs or 0.0) for name, (ours, theirs) in pairs.items()}
