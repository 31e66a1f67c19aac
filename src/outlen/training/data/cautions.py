"""What a user should know before trusting a run: about the traces, and about the result."""

from collections.abc import Mapping, Sequence

import numpy as np

from outlen.common.classes import LABELS, RARE_CLASS, THRESHOLDS, Thresholds
from outlen.common.display import plural
from outlen.errors import OutlenError
from outlen.evaluation.comparison import TAU_GAIN, judge_gain
from outlen.evaluation.metrics import Flags, Ints, known_classes
from outlen.evaluation.verdict import beats_chance
from outlen.traces.grouping import Sufficiency
from outlen.traces.record import Trace
from outlen.training.data.cleaning import clip_runaways
from outlen.zoo.manifest import Scores


def check_traces(traces: Sequence[Trace], sufficiency: Sufficiency, unusable: int, thresholds: Thresholds) -> list[str]:
    """Refuse traces that are too few to train on, and return any warnings about those that will do.

    `unusable` counts the traces that were left out.
    """
    if message := sufficiency.refusal:
        if unusable:
            message += f" {plural(unusable, 'request')} failed or had no token count, and cannot be used."
        raise OutlenError(message)
    lengths = np.array([trace.output_tokens for trace in traces])
    found = []
    if thresholds != THRESHOLDS:
        found.append(
            f"The thresholds are {thresholds[0]} and {thresholds[1]}, but Clairvoyant assumes {THRESHOLDS[0]} and "
            f"{THRESHOLDS[1]}: it would read this model's label and probabilities differently."
        )
    if not sufficiency.enough:
        found.append(sufficiency.verdict)
    _, runaways = clip_runaways(traces)
    if runaways:
        found.append(
            f"{plural(runaways, 'answer')} ran many times longer than the rest, up to {lengths.max():,} tokens, as "
            "when an LLM loops. Training counts each as the longest ordinary answer. A token cap would stop them."
        )
    return found + _about_caps(traces, lengths, thresholds[1]) + _about_classes(traces, lengths, thresholds)


def _about_caps(traces: Sequence[Trace], lengths: Ints, long: int) -> list[str]:
    capped = lengths[[trace.censored and trace.status == "ok" for trace in traces] & (lengths < long)]
    if len(capped) >= max(3, 0.02 * len(traces)):
        return [
            f"A token cap hides the long class: {plural(len(capped), 'answer')} ({len(capped) / len(traces):.0%}) were "
            f"cut off, typically at {np.median(capped):.0f} tokens, and long starts at {long}. They count "
            f"as lower bounds. Collect with --max-tokens {long * 3 // 2} or more."
        ]
    longest = int((lengths == lengths.max()).sum())
    if longest >= max(5, 0.05 * len(traces)) and not any(trace.finish_reason for trace in traces):
        return [
            f"{longest:,} answers have exactly {lengths.max():,} tokens and none has more, which looks like a token "
            'cap. If so, give those rows finish_reason "length", so that they count as lower bounds.'
        ]
    return []


def _about_classes(traces: Sequence[Trace], lengths: Ints, thresholds: Thresholds) -> list[str]:
    classes = known_classes(lengths, [trace.censored for trace in traces], thresholds)
    return [
        f"The {label} class is {'rare' if count else 'missing'}: {count} of {len(traces):,} answers. The "
        f"model may seldom or never say {label}."
        for label, count in zip(LABELS, np.bincount(classes[classes >= 0], minlength=3), strict=True)
        if count < RARE_CLASS
    ]


def about_replays(outdated: Flags, variants: Sequence[str]) -> list[str]:
    """A warning if `variants`, which read only the prompt, had to leave out the `outdated` replays."""
    if not outdated.any():
        return []
    return [
        "The same prompts were replayed with different system prompts, tools or answer formats, which "
        f"{' and '.join(variants)} cannot see. So only the latest setting was learned and scored there, without the "
        f"{plural(int(outdated.sum()), 'trace')} of the others."
    ]


def about_scores(metrics: Mapping[str, Scores], variant: str, references: Mapping[str, str]) -> list[str]:
    """Warnings if the model's order may be chance, or if another model's is better.

    `references` names the other models in `metrics`. The card adds whether the model beats prompt length.
    """
    ours, found = metrics[variant], []
    if not beats_chance(ours):
        low, high = ours["tau_interval"] or (None, None)
        why = "no tau can be measured" if low is None else f"tau is between {low:.2f} and {high:.2f}"
        found.append(
            f"On {ours['rows']:,} held-out rows the ordering cannot be told from chance ({why}). Do not rely on this "
            "model until more traces show that it works."
        )
    for key, name in references.items():
        theirs = metrics.get(key)
        if not theirs or theirs["rows"] != ours["rows"]:
            continue
        if judge_gain((theirs["tau"] or 0) - (ours["tau"] or 0), TAU_GAIN) == "better":
            found.append(
                f"{name} orders the held-out rows better than this model (tau {theirs['tau']:.2f} against "
                f"{ours['tau'] or 0:.2f}). That may be chance; compare both with `outlen evaluate` on newer traces."
            )
    return found
