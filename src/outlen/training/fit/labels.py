"""From recorded lengths to what is learned: LLMs' differences taken out, and cut-off answers completed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from scipy import sparse
from scipy.special import log_ndtr, ndtri_exp

from outlen.evaluation.metrics import Flags, Floats, Ints
from outlen.protocols.requests.llm_names import llm_key, never_thinks, public_name
from outlen.traces.record import Trace
from outlen.training.data.examples import Examples
from outlen.training.data.split import numbered
from outlen.training.fit.linear import USUAL_STRENGTH, Inputs, Nuisance, fit_linear
from outlen.training.recipes.augmentation import AUGMENTED
from outlen.training.settings import TrainOptions
from outlen.zoo.manifest import Scales

PLAIN, THINKING, TURNED_OFF = range(3)  # the thinking modes of an answer
_FEWEST_ROWS, _MOST_LLMS = 5, 150  # for an LLM to have a scale of its own
_FLOOR = 5  # tokens; on a log scale, the difference between 1 and 5 would otherwise dominate
_CEILING = 200_000  # tokens; a count above this is a logging error
_DRAWS = 8
_HALF_TRUSTED = 20  # with this many answers, all in atypical sources, an LLM gets half of its measured offset
_FURTHEST = 0.4  # in log tokens; an LLM that is wordy around its tool calls need not be wordy in chat
_FEWEST_TO_COMPARE = 5  # answers with thinking, and without
_LEAST_LEFT = 0.25  # of an answer that thinks, once the tokens that thinking always adds are taken off
# Real answers scatter, so their mean lies above their typical length, and calibration adds that back. A made-up length
# is a mean already.
_UNSCATTERED = 0.75
LOG_SHARE = 0.5
"""The target is a blend. Ranks suit an order, but only log lengths tell 3,000 tokens from 1,000, or 3 from 30."""


@dataclass(frozen=True)
class Labels:
    target: Floats  # for each example; its mean is 0.5, and its spread that of a rank from 0 to 1
    lengths: Floats  # for each row: one answer of the typical LLM, without what thinking adds on average
    scales: Scales


@dataclass(frozen=True)
class _Llms:
    """Which LLM gave each answer, and whether it was thinking, as far as that was known on arrival.

    A level is an LLM, but in an atypical source an LLM has a level of its own. A rare LLM is named "".
    """

    levels: list[tuple[str, str]]  # the LLM, and the atypical source or ""
    level: Ints  # of each row
    mode: Ints  # of each row: PLAIN, THINKING or TURNED_OFF


def make_labels(examples: Examples, inputs: Inputs, known: Scales, settings: TrainOptions) -> Labels:
    """Work out what to learn, and each LLM's scale.

    `inputs` must show no thinking. `known` says which LLMs think unasked, and what thinking does until shown otherwise.
    """
    traces = examples.traces
    recorded = np.clip([(trace.output_tokens or 0) / (trace.n_choices or 1) for trace in traces], 1, _CEILING)
    cut = np.array([trace.censored for trace in traces])
    llms = _llms_of(traces, {*settings.atypical_sources, AUGMENTED}, known)
    tobit = _fit_tobit(recorded, cut, llms, examples, inputs, settings.seed)
    lengths = recorded.copy()
    lengths[cut] = np.exp(tobit.draws[:, 0])

    weight = (examples.weight / np.bincount(examples.of_row))[examples.of_row]
    scales, scale = _fit_scales(tobit, llms, lengths, weight, known)
    answers = _answers(traces, recorded, cut, tobit.draws)
    row_of = np.repeat(np.arange(len(traces)), [len(some) for some in answers])
    scale_of_target: Floats = scale / np.where([trace.source == AUGMENTED for trace in traces], _UNSCATTERED, 1)
    targets = _targets(np.concatenate(answers) / scale_of_target[row_of], (weight / np.bincount(row_of))[row_of])
    return Labels(examples.mean(np.bincount(row_of, targets) / np.bincount(row_of)), lengths / scale, scales)


def _llms_of(traces: Sequence[Trace], atypical: Collection[str], habits: Scales) -> _Llms:
    spellings = Counter(trace.llm or "" for trace in traces)
    rows: Counter[str] = Counter()
    names: dict[str, str] = {}
    for spelling, count in spellings.most_common():
        rows[names.setdefault(llm_key(spelling), public_name(spelling))] += count
    known = {name for name, count in rows.most_common(_MOST_LLMS) if count >= _FEWEST_ROWS}
    name_of = {spelling: names[llm_key(spelling)] for spelling in spellings}
    name_of = {spelling: name if name in known else "" for spelling, name in name_of.items()}
    levels = [(name_of[t.llm or ""], t.source if t.source and t.source in atypical else "") for t in traces]

    asked = [(name, trace.llm, trace.wants_thinking) for trace, (name, _) in zip(traces, levels, strict=True)]
    # Turning thinking off is a mode of its own only where it can be compared with leaving it unset.
    unset = {name for name, llm, wish in set(asked) if habits.thinks(llm, wish) is None}
    modes = {}
    for name, llm, wish in set(asked):
        if habits.thinks(llm, wish) and (wish or not never_thinks(llm or "")):
            modes[name, llm, wish] = THINKING
        elif wish is False and name in unset:
            modes[name, llm, wish] = TURNED_OFF
        else:
            modes[name, llm, wish] = PLAIN
    mode = np.array([modes[one] for one in asked])
    return _Llms(list(dict.fromkeys(levels)), numbered(levels), mode)


def thinking_defaults(traces: Sequence[Trace], known: Mapping[str, bool]) -> dict[str, bool]:
    """`known`, corrected by what LLMs were seen to do when a request left thinking to them."""
    seen: dict[str, list[bool]] = defaultdict(list)
    for trace in traces:
        if trace.wants_thinking is None and (trace.thinking or trace.origin in ("live", "replay")):
            for key in {"", llm_key(trace.llm or "")}:
                seen[key].append(bool(trace.thinking))
    habits = dict(known)
    for key in sorted(seen, key=lambda key: (len(key), key)):
        thinks = 2 * sum(seen[key]) > len(seen[key])
        if len(seen[key]) >= _FEWEST_ROWS and thinks != bool(Scales(thinks_by_default=habits).thinks(key, None)):
            habits[key] = thinks
    return habits


@dataclass(frozen=True)
class _Tobit:
    """A regression of log lengths in which a cut-off answer counts as a lower bound."""

    score: Floats  # for each row: what its request explains
    of_levels: Floats  # the offset of each of `_Llms.levels`
    of_modes: Floats  # the offset of each thinking mode
    draws: Floats  # [cut-off rows, _DRAWS]: log lengths that each might have reached


def _fit_tobit(recorded: Floats, cut: Flags, llms: _Llms, examples: Examples, inputs: Inputs, seed: int) -> _Tobit:
    """Fit the offsets and complete the cut-off answers in turn, since each needs the other (stochastic EM)."""
    rng = np.random.default_rng(seed)
    tobit = _Tobit(
        score=np.zeros(len(recorded)),
        of_levels=np.zeros(llms.level.max() + 1),
        of_modes=np.zeros(llms.mode.max() + 1),
        draws=np.zeros((0, _DRAWS)),
    )
    factors = [codes for codes in (llms.level, llms.mode) if len(np.unique(codes)) > 1]
    if not factors and not cut.any():
        return tobit
    nuisance = Nuisance(_shares(examples, factors)) if factors else None
    bound = np.log(np.maximum(recorded, _FLOOR))
    logs = bound.copy()
    for _ in range(6 if cut.mean() > 0.1 else 1):
        fit = fit_linear(inputs, examples, examples.mean(logs), nuisance=nuisance, strengths=[USUAL_STRENGTH])
        score = fit.score[examples.of_row]
        errors, (of_levels, of_modes) = _effects(logs - score, examples, [llms.level, llms.mode])
        draws = _beyond(bound[cut], (logs - errors)[cut], max(float(errors.std()), 0.2), rng)
        logs[cut] = draws[:, 0]
        tobit = _Tobit(score, of_levels, of_modes, draws)
    return tobit


def _fit_scales(tobit: _Tobit, llms: _Llms, lengths: Floats, weight: Floats, known: Scales) -> tuple[Scales, Floats]:
    """The scales for the manifest, and the factor by which its LLM and thinking lengthened each row's answer."""
    of_levels = _centred(tobit.of_levels, llms, weight)
    scale = np.exp(of_levels[llms.level])
    scales = replace(known, llm=_published(of_levels, llms))
    turned_off, thinking = llms.mode == TURNED_OFF, llms.mode == THINKING
    if turned_off.any():
        factor = np.exp(tobit.of_modes[TURNED_OFF] - tobit.of_modes[PLAIN])
        scales = replace(scales, thinking_off=round(float(factor), 4))
        scale[turned_off] *= scales.thinking_off
    if thinking.sum() >= _FEWEST_TO_COMPARE:
        factor, tokens = _thinking(lengths / scale, tobit.score, thinking, weight, known)
        scales = replace(scales, thinking_on=factor, thinking_tokens=tokens)
    # The graph must give what these two then turn into the answer's length.
    whole = (lengths / scale)[thinking]
    scale[thinking] *= scales.thinking_on * whole / np.maximum(whole - scales.thinking_tokens, _LEAST_LEFT * whole)
    return scales, scale


def _answers(traces: Sequence[Trace], recorded: Floats, cut: Flags, draws: Floats) -> list[Sequence[float]]:
    """Each row's lengths: its answer and any other samples. A lone answer that was cut off gets the draws instead."""
    answers: list[Sequence[float]] = [
        trace.samples if trace.samples and length in trace.samples else (length, *(trace.samples or ()))
        for trace, length in zip(traces, recorded, strict=True)
    ]
    for row, drawn in zip(np.flatnonzero(cut).tolist(), np.exp(draws), strict=True):
        answers[row] = traces[row].samples or tuple(drawn)
    return answers


def _shares(examples: Examples, factors: list[Ints]) -> sparse.csr_array:
    """For each example, the share of its answers at each level.

    Fitted beside the words, these keep a verbose LLM from being mistaken for the topics that people bring to it.
    """
    share = (1 / np.bincount(examples.of_row))[examples.of_row]
    return sparse.hstack([sparse.csr_array((share, (examples.of_row, codes))) for codes in factors], format="csr")


def _centred(offsets: Floats, llms: _Llms, weight: Floats) -> Floats:
    """Each level's log factor against the typical LLM, or in an atypical source against that source's other LLMs."""
    source = np.unique([source for _, source in llms.levels], return_inverse=True)[1]
    mass = np.bincount(llms.level, weight) + 1e-9
    return np.asarray(offsets - np.log(np.bincount(source, mass * np.exp(offsets)) / np.bincount(source, mass))[source])


def _published(offsets: Floats, llms: _Llms) -> dict[str, float]:
    """Each LLM's factor. It should suit ordinary traffic, so atypical sources count only for an LLM with no other."""
    rows, factors = np.bincount(llms.level), {}
    for name in sorted({name for name, _ in llms.levels} - {""}):
        if (name, "") in llms.levels:
            offset = offsets[llms.levels.index((name, ""))]
        else:
            own = [at for at, (other, _) in enumerate(llms.levels) if other == name]
            offset = rows[own] @ offsets[own] / (rows[own].sum() + _HALF_TRUSTED)
            if any(not source for _, source in llms.levels):
                offset = np.clip(offset / 2, -_FURTHEST, _FURTHEST)
        factors[name] = round(float(np.exp(offset)), 4)
    return factors


def _thinking(lengths: Floats, score: Floats, thinks: Flags, weight: Floats, known: Scales) -> tuple[float, float]:
    """On average, thinking turns a length x into factor * x + tokens. Returns those two.

    The request variant learns how each request departs from that. It can go no lower than `tokens`, so they are few.
    """
    most = (1 - _LEAST_LEFT) * float(np.quantile(lengths[thinks], 0.02))
    if (~thinks).sum() < _FEWEST_TO_COMPARE:
        return known.thinking_on, round(min(known.thinking_tokens, most), 1)
    # What each answer would have been without thinking, from the answers that were.
    centred = score - np.average(score[~thinks], weights=weight[~thinks])
    moment = weight[~thinks] * centred[~thinks]
    slope = moment @ np.log(lengths[~thinks]) / (moment @ centred[~thinks] + 1e-9)
    plain = np.exp(np.clip(slope, 0, 2) * centred)
    plain *= np.average(lengths[~thinks], weights=weight[~thinks]) / np.average(plain[~thinks], weights=weight[~thinks])

    usual, whole = (float(np.average(values[thinks], weights=weight[thinks])) for values in (plain, lengths))
    tokens = float(np.clip(whole - usual, 0, most))
    return round(max((whole - tokens) / usual, 1), 4), round(tokens, 1)


def _effects(residual: Floats, examples: Examples, factors: list[Ints]) -> tuple[Floats, list[Floats]]:
    """What is left of `residual`, and an offset for each level of each factor.

    Every request gets an offset too, so LLMs that answered the same requests are compared on those.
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


def _beyond(bound: Floats, mean: Floats, spread: float, rng: np.random.Generator) -> Floats:
    """[rows, _DRAWS] from a normal distribution, given that each is at least its bound. They cover it evenly."""
    strata = rng.permuted(np.tile(np.arange(_DRAWS), (len(bound), 1)), axis=1)
    chance = log_ndtr((mean - bound) / spread)[:, None] + np.log((strata + 0.5) / _DRAWS)
    return np.asarray(mean[:, None] - spread * ndtri_exp(chance))


def _targets(lengths: Floats, weights: Floats) -> Floats:
    """Blend each length's rank with its logarithm, scaled to the same spread."""
    logs = np.log(lengths + _FLOOR)
    logs -= np.average(logs, weights=weights)
    spread = max(float(np.sqrt(12 * np.average(logs**2, weights=weights))), 1e-6)  # a rank's variance is 1/12
    return np.asarray((1 - LOG_SHARE) * _ranks(lengths, weights) + LOG_SHARE * (0.5 + logs / spread))


def _ranks(values: Floats, weights: Floats) -> Floats:
    """The weighted share of values below each, with ties counted half."""
    place = np.unique(values, return_inverse=True)[1]
    mass = np.bincount(place, weights) / weights.sum()
    return np.asarray((np.cumsum(mass) - mass / 2)[place])
