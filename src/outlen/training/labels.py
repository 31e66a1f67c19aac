"""From recorded lengths to what is learned: LLMs' differences taken out, and cut-off answers completed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtri_exp
from scipy.stats import rankdata

from outlen.request.llm_names import llm_key, public_name
from outlen.training.arrays import Floats, Ints
from outlen.training.examples import Examples
from outlen.training.linear import Inputs, fit_linear
from outlen.zoo.manifest import Scales

_FLOOR = 5  # tokens; on a log scale, the difference between 1 and 5 would otherwise dominate
_CEILING = 200_000  # tokens; a count above this is a logging error, and would swamp every mean
_DRAWS = 8
_ATYPICAL = 0.02  # the weight of such a row: enough to place an LLM that has answered nothing else
_FEWEST_ROWS, _MOST_LLMS = 5, 100


@dataclass(frozen=True)
class Labels:
    target: Floats  # for each example: the mean rank of its answers, from 0 to 1
    lengths: Floats  # for each row: one answer of the typical LLM
    scales: Scales


def make_labels(examples: Examples, inputs: Inputs, seed: int) -> Labels:
    traces, rng = examples.traces, np.random.default_rng(seed)
    recorded = np.clip([float(trace.output_tokens or 0) for trace in traces], 1, _CEILING)
    cut = np.array([trace.censored for trace in traces])
    (llms, llm), (switches, switch) = _levels(examples)
    factors = [codes for codes in (llm, switch) if len(np.unique(codes)) > 1]
    offsets = [np.zeros(codes.max() + 1) for codes in (llm, switch)]

    # Each part needs the other's result, so they take turns: the stochastic EM algorithm for a Tobit model.
    bound = np.log(np.maximum(recorded, _FLOOR))
    logs = bound.copy()
    draws: Floats = np.zeros((0, _DRAWS))
    nuisance = _shares(examples, factors) if factors else None
    for _ in range(6 if cut.mean() > 0.1 else 1 if cut.any() or factors else 0):
        fit = fit_linear(inputs, examples, examples.mean(logs), nuisance=nuisance, strengths=(0.6,))
        errors, offsets = _effects(logs - fit.score[examples.of_row], examples, [llm, switch])
        draws = _beyond(bound[cut], (logs - errors)[cut], max(float(errors.std()), 0.2), rng)
        logs[cut] = draws[:, 0]

    offset = offsets[0][llm] + offsets[1][switch]
    row_weight = (examples.weight / np.bincount(examples.of_row))[examples.of_row]
    typical = np.log(np.average(np.exp(offset), weights=row_weight))
    scale = np.exp(offset - typical)
    lengths = recorded.copy()
    lengths[cut] = np.exp(logs[cut])

    answers: list[Sequence[float]] = [
        trace.samples if trace.samples and length in trace.samples else (length, *(trace.samples or ()))
        for trace, length in zip(traces, recorded, strict=True)
    ]
    for row, drawn in zip(np.flatnonzero(cut).tolist(), np.exp(draws), strict=True):
        answers[row] = traces[row].samples or tuple(drawn)
    row_of = np.repeat(np.arange(len(traces)), [len(some) for some in answers])
    ranks = _ranks(np.concatenate(answers) / scale[row_of], (row_weight / np.bincount(row_of))[row_of])
    target = examples.mean(np.bincount(row_of, ranks) / np.bincount(row_of))

    # A request that leaves thinking unset gets no factor, so the LLMs' factors carry what is usual.
    usual = offsets[1][switches.index(None)] if None in switches else np.log(np.exp(offsets[1][switch]).mean())
    thinking = {value: round(float(np.exp(offsets[1][at] - usual)), 4) for at, value in enumerate(switches)}
    of_llms = np.exp(offsets[0] + usual - typical + _in_typical_sources(logs - offset, llm, examples))
    named = {name: round(float(of_llms[at]), 4) for at, name in enumerate(llms) if name}
    scales = Scales(llm=named, thinking_on=thinking.get(True, 1.0), thinking_off=thinking.get(False, 1.0))
    return Labels(target, lengths / scale, scales)


def _levels(examples: Examples) -> tuple[tuple[list[str], Ints], tuple[list[bool | None], Ints]]:
    """The LLMs and the settings of the thinking flag, each with every row's index. A rare LLM is named ""."""
    spellings = Counter(trace.llm or "" for trace in examples.traces)
    rows: Counter[str] = Counter()
    names: dict[str, str] = {}
    for spelling, count in spellings.most_common():
        rows[names.setdefault(llm_key(spelling), public_name(spelling))] += count
    known = {name for name, count in rows.most_common(_MOST_LLMS) if count >= _FEWEST_ROWS}
    name_of = {spelling: name if (name := names[llm_key(spelling)]) in known else "" for spelling in spellings}
    llms = sorted(set(name_of.values()))
    index = {spelling: llms.index(name) for spelling, name in name_of.items()}
    switches = sorted({trace.wants_thinking for trace in examples.traces}, key=str)
    return (
        (llms, np.array([index[trace.llm or ""] for trace in examples.traces])),
        (switches, np.array([switches.index(trace.wants_thinking) for trace in examples.traces])),
    )


def _shares(examples: Examples, factors: list[Ints]) -> Floats:
    """For each example, the share of its answers at each level. Fitted beside the words, these keep a verbose LLM
    from being mistaken for the topics that people bring to it."""
    return np.column_stack([examples.mean(1.0 * (codes == at)) for codes in factors for at in np.unique(codes)])


def _effects(residual: Floats, examples: Examples, factors: list[Ints]) -> tuple[Floats, list[Floats]]:
    """What is left of `residual`, and an offset for each level of each factor.

    Every prompt gets an offset too, so LLMs that answered the same prompts are compared on those.
    """
    levels = [*factors, examples.of_row]
    offsets = [np.zeros(codes.max() + 1) for codes in levels]
    counts = [np.bincount(codes) + shrink for codes, shrink in zip(levels, (2.0, 2.0, 0.5), strict=True)]
    left = residual - residual.mean()
    for _ in range(60):
        for at, codes in enumerate(levels):
            left += offsets[at][codes]
            offsets[at] = np.bincount(codes, left) / counts[at]
            left -= offsets[at][codes]
    return left + offsets[-1][examples.of_row], offsets[:-1]


def _in_typical_sources(levelled: Floats, llm: Ints, examples: Examples) -> Floats:
    """How far each LLM's log lengths still lie from the others' on the same prompts, in the typical sources.

    The labels are levelled over all sources, but a published factor should suit ordinary traffic.
    """
    if not examples.atypical.any():
        return np.zeros(llm.max() + 1)
    weight = np.where(examples.atypical[examples.of_row], _ATYPICAL, 1.0)
    apart = levelled - examples.mean(levelled)[examples.of_row]
    return np.asarray(np.bincount(llm, weight * apart) / (np.bincount(llm, weight) + 2))


def _beyond(bound: Floats, mean: Floats, spread: float, rng: np.random.Generator) -> Floats:
    """[rows, _DRAWS] from a normal distribution, given that each is at least its bound. They cover it evenly."""
    strata = rng.permuted(np.tile(np.arange(_DRAWS), (len(bound), 1)), axis=1)
    chance = log_ndtr((mean - bound) / spread)[:, None] + np.log((strata + 0.5) / _DRAWS)
    return np.asarray(mean[:, None] - spread * ndtri_exp(chance))


def _ranks(values: Floats, weights: Floats) -> Floats:
    """The weighted share of values below each, with ties counted half."""
    place = rankdata(values, "dense") - 1
    mass = np.bincount(place, weights) / weights.sum()
    return np.asarray((np.cumsum(mass) - mass / 2)[place])
