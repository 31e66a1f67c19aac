"""Cleaning traces before training: unusable rows, answers that looped, and replays that a later one replaced."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from outlen.evaluation.metrics import Flags
from outlen.model import feature_sets
from outlen.traces.grouping import Census
from outlen.traces.record import Trace, prompt_key

_LEAST_RUNAWAY = 4096  # tokens; an answer that was meant can be this long on any traffic
_USUAL_QUANTILE, _TIMES_USUAL = 0.95, 8  # a log-normal tail seldom reaches this many times this quantile
_FEWEST_PEERS = 20  # answers, to have such a quantile


def usable_rows(traces: Sequence[Trace], keep_order: bool = False) -> list[Trace]:
    """The rows to learn from. Unless `keep_order`, they are sorted by content, so file order changes no model."""

    def digest(t: Trace) -> bytes:
        known = (t.output_tokens, t.samples, t.censored, t.model, t.thinking, t.group, t.source, t.timestamp)
        asked = (feature_sets.texts(t), feature_sets.counts(t), t.llm, t.wants_thinking)
        return hashlib.blake2b(repr((asked, known, t.origin, t.count_source)).encode(), digest_size=16).digest()

    rows = [trace for trace in traces if trace.usable]
    return rows if keep_order else sorted(rows, key=digest)


def clip_runaways(traces: Sequence[Trace]) -> tuple[list[Trace], int]:
    """Shorten each runaway answer to the longest ordinary one of its kind. Returns the traces and how many changed.

    A runaway is so much longer than the rest that the LLM must have looped. One would swamp every mean.
    """
    lengths = np.array([trace.output_tokens or 0 for trace in traces])
    kinds = defaultdict(list)
    for row, trace in enumerate(traces):
        kinds[trace.source, trace.llm, trace.wants_thinking].append(row)
    result, count = list(traces), 0
    for rows in kinds.values():
        peers = lengths[rows] if len(rows) >= _FEWEST_PEERS else lengths
        limit = max(_LEAST_RUNAWAY, _TIMES_USUAL * np.quantile(peers, _USUAL_QUANTILE, method="lower"))
        longest = int(peers[peers <= limit].max())
        for row in rows:
            if lengths[row] > limit:
                result[row] = replace(traces[row], output_tokens=longest, status="ok", finish_reason=None)
                count += 1
    return result, count


def outdated_replays(traces: Sequence[Trace], scored: Flags) -> Flags:
    """Flag the rows that were replayed again under a later setting, which a prompt-only variant cannot tell apart.

    A setting is a system prompt, tools, an answer format and an effort. Two are rivals if they share half of the
    prompts of the smaller, so a file whose prompts bring their own system prompts loses nothing. A trial that is too
    small to train on never displaces a full replay.
    """
    settings: dict[Hashable, list[int]] = defaultdict(list)
    for row, trace in enumerate(traces):
        if trace.origin == "replay":
            effort = trace.thinking_effort, trace.thinking_budget
            settings[trace.system or None, trace.tool_names, trace.answer_format, *effort].append(row)

    def is_full(rows: list[int]) -> bool:
        return not Census(traces[row] for row in rows if scored[row]).sufficiency().refusal

    ranked = [(is_full(rows), max(traces[row].timestamp or 0 for row in rows), rows) for rows in settings.values()]
    flags, kept = np.zeros(len(traces), bool), list[set[int]]()
    for full, _, rows in sorted(ranked, reverse=True):
        prompts = {prompt_key(traces[row].prompt) for row in rows}
        if any(2 * len(prompts & other) >= min(len(prompts), len(other)) for other in kept):
            flags[rows] = True
        elif full:
            kept.append(prompts)
    return flags
