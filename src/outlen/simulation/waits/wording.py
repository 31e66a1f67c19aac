"""`outlen waits` and the status page in words and tables."""

from collections.abc import Sequence
from dataclasses import replace

from outlen.common.display import Table, number, plural
from outlen.simulation.waits.observed import FEW
from outlen.simulation.waits.records import Accuracy, LongWait, WaitComparison, WaitGroup, Waits

DAYS_SHOWN = 14
_NAME_CHARS = 40
_MODES = {"serve": "through `outlen serve`", "shadow": "through `outlen serve --shadow`", "recorded": "as recorded"}
_ESTIMATED = {"serve": "arrival order*", "shadow": "with outlen*", "recorded": "with outlen*"}  # a heading
_ON_PEOPLE = {
    "helps": "People {would}wait less with outlen.",
    "nothing": "People {would}wait about as long with outlen as without it.",
    "harms": "People {would}wait longer with outlen.",
    "cannot_tell": "outlen cannot tell whether people {would}wait less with it.",
    "too_few": f"Too few requests have come from people: a verdict needs {FEW}.",
}
_ON_JOBS = {
    "helps": "Jobs {would}take less time with outlen.",
    "nothing": "Jobs {would}take about as long.",
    "harms": "Jobs {would}take longer with outlen.",
    "cannot_tell": "outlen cannot tell whether jobs {would}take longer.",
    "too_few": "Too few requests have come from jobs for a verdict.",
}
_LEFT_OUT = {
    "replayed": "replayed from a file of prompts, so nobody waited",
    "untimed": "without `time` or `latency_ms`",
    "refused": "refused or failed, with no wait on record",
    "other_domains": "of other domains than the latest request's. Choose one with --domain",
}


def duration(seconds: float) -> str:
    """A time in seconds, minutes or hours, whichever reads best."""
    if seconds < 0.005:
        return "0 s"
    if seconds < 600:
        return f"{number(seconds, 's')} s"
    if seconds < 7200:
        return f"{number(seconds / 60, 's')} min"
    return f"{number(seconds / 3600, 's')} h"


def name(text: str) -> str:
    """A client's or an LLM's name, unable to pass for code or to turn the line around.

    A long one is cut in the middle, since LLMs' names often differ only in the size or quantization at their end.
    """
    if len(text) > _NAME_CHARS:
        text = f"{text[: _NAME_CHARS // 2 - 3]}...{text[-_NAME_CHARS // 2 :]}"
    return "".join(char if char.isprintable() and char != "`" else "?" for char in text)


def _change(group: WaitGroup) -> str:
    """How outlen changes a group's mean wait, as a percentage."""
    before, after = group.arrival_order.mean_s, group.outlen.mean_s
    if before < 0.005:
        return "-"
    return number(round(after / before - 1, 3), "+.0%").replace("-0%", "+0%")


def blocks(waits: Waits) -> list[Table | list[str]]:
    """All that `outlen waits` prints. The latest mode is given in full."""
    latest, *others = waits.comparisons
    backend = [load(latest)]
    if latest.accuracy:
        backend.append(_accuracy(latest.accuracy))
    found: list[Table | list[str]] = [[scope(latest)], verdict(latest), who_moved(latest), *tables(latest), backend]
    found += [[f"Also {scope(other)} For their tables, use --since and --until.", *_leads(other)] for other in others]
    return [*found, ["Limits of the estimate:", *(f"- {line}" for line in [*limits(latest), *_doubts(waits)])]]


def left_out(waits: Waits) -> list[str]:
    """A line for each reason that traces were left out."""
    return [f"Left out {plural(count, 'trace')}: {_LEFT_OUT[why]}." for why, count in waits.left_out.items()]


def scope(result: WaitComparison) -> str:
    """Which requests a comparison covers, and when they came."""
    first, last = (time[:16].replace("T", " ") for time in (result.first, result.last))
    period = f"at {first}" if first == last else f"from {first} to {last.removeprefix(first[:11])}"
    text = f"This covers {plural(result.all.requests, 'request')} {_MODES[result.mode]}, {period} UTC."
    if result.cancelled:
        text += f" Their clients cancelled {result.cancelled:,} of them."
    if result.unfinished:
        text += f" It counts the wait so far of {result.unfinished:,} still waiting or being answered."
    if result.failed:
        text += f" It leaves out {result.failed:,} more that failed."
    return text


def verdict(result: WaitComparison) -> list[str]:
    """Whether people are better off and why not, what became of jobs, and what to do next."""
    lines, on = _leads(result), result.mode == "serve"
    if not on and result.backend.loading_share > 0.05:
        lines.append(
            f"The real gain should be larger: {result.backend.loading_share:.0%} of the backend's work was changing "
            "between LLMs, which outlen does less often, and the estimate leaves that out."
        )
    if result.verdict == "helps" and not on:
        how = "leave out --shadow" if result.mode == "shadow" else "point clients at `outlen serve --backend URL`"
        lines.append(f"To switch on, {how}.")
    return lines


def _leads(result: WaitComparison) -> list[str]:
    """The verdict on people with its figures and its cause, and then that on jobs."""
    would, people, jobs = "" if result.mode == "serve" else "would ", result.people, result.jobs
    lines = [_ON_PEOPLE[result.verdict].format(would=would)]
    if people:
        lines.append(f"Over {plural(people.requests, 'request')}, their mean wait was {_both(result, people)}.")
    if result.verdict == "cannot_tell":
        lines[-1] += " Chance alone could make such a difference."
    if result.cause:
        lines.append(_cause(result))
    if jobs:
        count = jobs.all.requests
        whose = "The one job's total time" if count == 1 else f"The mean total time of {count:,} jobs"
        lines.append(f"{_ON_JOBS[jobs.verdict].format(would=would)} {whose} was {_both(result, jobs.all)}.")
        if result.verdict == "too_few":  # a burst from one client is a job, whose total time no order changes
            lines.append(f"Over all requests, the mean wait was {_both(result, result.all)}.")
    return lines


def _both(result: WaitComparison, group: WaitGroup) -> str:
    """A group's measured mean, and its estimate in the other order."""
    measured, estimated = map(duration, _measured_first(result, group.outlen.mean_s, group.arrival_order.mean_s))
    other = "in arrival order" if result.mode == "serve" else "with outlen"
    return f"{measured}, and {other} it would have been about {estimated}"


def _measured_first(result: WaitComparison, outlen_s: float, arrival_order_s: float) -> tuple[float, float]:
    return (outlen_s, arrival_order_s) if result.mode == "serve" else (arrival_order_s, outlen_s)


def _cause(result: WaitComparison) -> str:
    best = duration(result.best_mean_wait_s or 0)
    match result.cause:
        case "no_queue":
            return f"There is hardly a queue to reorder: an answer itself takes {duration(result.mean_service_s)}."
        case "queue_in_backend":
            return (
                f"{result.backend.inside_share:.0%} of the waiting was inside the backend, where outlen cannot "
                "reorder. Lower --slots to what the backend serves at once."
            )
        case "client_rules":
            return "The cause is not the predictions, but the priorities, which put other requests before people's."
        case "little_to_gain":
            return f"Even perfect predictions would give {best}: requests seldom wait together, or are too alike."
    return (
        f"The predictions do not fit this traffic: perfect ones would give {best}. "
        "`outlen serve --domain D --learn` fits a model to it as requests come in."
    )


def who_moved(result: WaitComparison) -> list[str]:
    """Who gained most and who paid most, unless it may all be chance."""
    if result.verdict in ("cannot_tell", "too_few"):
        return []
    return list(filter(None, [_most_moved(result, -1), _most_moved(result, 1)]))


def _most_moved(result: WaitComparison, sign: int) -> str:
    """A sentence on the class, client and LLM whose mean wait rose most (or with a sign of -1, fell most)."""

    def moved(group: WaitGroup) -> float:
        return sign * (group.outlen.mean_s - group.arrival_order.mean_s)

    found = []
    for phrase, groups in (("{} answers", result.by_class), ("client {}", result.by_client), ("LLM {}", result.by_llm)):
        group = max(groups, key=moved)
        # Naming nearly everybody says nothing, unless the rest are another client.
        some = group.requests < result.all.requests * (1 if groups is result.by_client else 0.9)
        if some and moved(group) > 0.05 * max(group.arrival_order.mean_s, result.mean_service_s):
            means = f"{duration(group.arrival_order.mean_s)} to {duration(group.outlen.mean_s)}"
            found.append(f"{phrase.format(name(group.name))} ({means})")
    moves = {-1: "fell", 1: "rose"} if result.mode == "serve" else {-1: "would fall", 1: "would rise"}
    return f"Over all requests, the mean wait {moves[sign]} most for {' and for '.join(found)}." if found else ""


def tables(result: WaitComparison, narrow: bool = False) -> list[Table]:
    """People's waits, jobs' times, all waits by group, and the longest. `narrow` is for a phone."""
    found = [_table(result, "Seconds waited, by who asked", result.by_role)]
    if result.jobs:
        found.append(_table(result, "Seconds that a whole job took, by client", result.jobs.by_client, "jobs"))
    days = "by day" if len(result.by_day) <= DAYS_SHOWN else f"on the last {DAYS_SHOWN} days"
    for title, groups in (
        ("by length of answer", result.by_class),
        ("by client", result.by_client),
        ("by LLM", result.by_llm),
        (days, result.by_day[-DAYS_SHOWN:]),
    ):
        if len(groups) > 1:
            found.append(_table(result, f"Seconds waited, {title}", groups))
    if narrow:
        found = [replace(table, header=table.header[:-2], rows=[row[:-2] for row in table.rows]) for table in found]
    return [*found, _worst(result, narrow)] if result.worst else found


def _seconds(value: float) -> str:
    return number(value, "s" if value >= 1 else ".2f")


def _table(result: WaitComparison, title: str, groups: Sequence[WaitGroup], counted: str = "requests") -> Table:
    rows = []
    for group in groups:
        means = _measured_first(result, group.outlen.mean_s, group.arrival_order.mean_s)
        tails = _measured_first(result, group.outlen.p95_s, group.arrival_order.p95_s)
        rows.append(
            [name(group.name), f"{group.requests:,}", *map(_seconds, means), _change(group), *map(_seconds, tails)]
        )
    header = ["", counted, "mean", _ESTIMATED[result.mode], "change", "P95", _ESTIMATED[result.mode]]
    return Table(f"{title} (*estimated)", header, rows)


def _worst(result: WaitComparison, narrow: bool) -> Table:
    def arrived(each: LongWait) -> str:
        date, time = each.time[:10], each.time[11:19]
        return time if narrow else f"{date} {time}"

    def whose(each: LongWait) -> str:
        parts = ((each.client, result.by_client), (each.llm, result.by_llm))
        return ", ".join(name(text) for text, groups in parts if text and len(groups) > 1)

    rows = [
        [
            f"{arrived(each)} {whose(each)}".strip(),
            number(each.output_tokens, ",.0f") if each.status == "ok" else each.status,
            number(each.predicted_tokens, ",.0f"),
            *map(_seconds, _measured_first(result, each.outlen_s, each.arrival_order_s)),
        ]
        for each in result.worst
    ]
    return Table(
        "The longest waits, in seconds", ["arrived", "tokens", "predicted", "waited", _ESTIMATED[result.mode]], rows
    )


def load(result: WaitComparison) -> str:
    """How busy the backend was."""
    backend, hour = result.backend, result.backend.busiest_hour_share
    return (
        f"The backend was busy {number(backend.busy_share or 0, '.0%')} of the time"
        + ("" if hour is None else f", and {hour:.0%} of its busiest hour")
        + f". {backend.waited_share:.0%} of requests had to wait."
    )


def _accuracy(result: Accuracy) -> str:
    who = name(result.predictor)
    if result.answers < FEW:
        return f"With {plural(result.answers, 'answer')} so far, {who} cannot be scored: that takes {FEW}."
    if result.tau is None:
        order = "cannot be scored on order"
    else:
        order = f"has a tau of {result.tau:.2f} (0 is a coin, 1 is perfect)"
    return (
        f"On its last {result.answers:,} answers, {who} {order}, "
        f"and answers were {number(result.length_ratio, '.2f')} times as long as predicted."
    )


def limits(result: WaitComparison) -> list[str]:
    """What the estimate assumes, and what it cannot see."""
    backend = result.backend
    slots = f" on {plural(backend.slots, 'slot')}" if backend.slots else ""
    if backend.slots and backend.slots_for_each_llm:
        slots += " for each LLM"
    order = "in arrival order" if result.mode == "serve" else "with `serve`'s defaults"
    lines = [
        f"The estimate replays the same requests{slots}, {order}. Each takes as long as it did, and one that followed "
        "an answer follows it again. It cannot see another order's effect on the prompt cache."
    ]
    if backend.inside_share is not None and backend.slots:
        lines.append("Nor can it see whether the backend could serve more at once than outlen sends it (--slots).")
    if result.mode == "serve" and backend.loading_share:
        lines.append("Arrival order is charged for its own changes between LLMs, at what a change was seen to cost.")
    elif len(result.by_llm) > 1 and backend.slots and not (backend.slots_for_each_llm or backend.loading_share):
        lines.append("It counts no cost for changing between LLMs. If there is one, outlen saves more.")
    if backend.waits_inferred:
        lines.append("The backend reports no waits, so they were worked out from when its answers came.")
    if backend.misfit_share > 0.1:
        lines.append("How many requests the backend served at once kept changing, so the estimate is rough.")
    if result.gave_up:
        lines.append(f"{plural(result.gave_up, 'request')} gave up in the queue, so their lengths are predicted ones.")
    return lines


def _doubts(waits: Waits) -> list[str]:
    lines = []
    if waits.mode_inferred:
        lines.append("Older traces do not say whether --shadow was on. That was judged from who overtook whom.")
    if waits.trained_on:
        lines.append("The model was trained on many of these prompts, which flatters it. Use --since for newer ones.")
    return lines
