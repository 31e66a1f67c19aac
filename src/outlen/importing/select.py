"""Choosing the traces to work on: files or a domain, then `--where`, `--since` and `--until`."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outlen.common.display import plural
from outlen.common.home import bundled, check_name, domain_dir
from outlen.common.times import Moment, period
from outlen.errors import OutlenError, UsageError, needs_extra
from outlen.importing.context import ReadOptions
from outlen.importing.read import Data, ReadReport, iter_traces, list_files
from outlen.protocols.requests.llm_names import llm_key
from outlen.protocols.requests.shape import OPTIONS, Count
from outlen.traces.grouping import request_key
from outlen.traces.in_memory import Records, paths_or_records
from outlen.traces.record import FIELDS, Trace, field_value, fields_of_type, parse_where, spell, to_dict
from outlen.traces.store import GENERAL, collected_domains, domain_files

if TYPE_CHECKING:
    import pandas


def drop_superseded(traces: Iterable[Trace], report: ReadReport) -> Iterator[Trace]:
    """The traces without the cut-off answers that a replay of the same request has replaced.

    A finished answer replaces one that timed out or has no known cap, and any answer replaces one under a lower cap.
    Samples under one cap all stay: to drop those that reached it would make the LLM look briefer than it is.
    Live and imported traces stay too, since there each row is a request of its own.
    """
    highest_cap: dict[Hashable, float] = {}
    finished: set[Hashable] = set()
    held: list[Trace] = []  # from the first cut-off one on, so that a replay's traces keep their order
    for trace in traces:
        is_replayed = trace.origin == "replay"
        if is_replayed and trace.usable and trace.status == "ok":
            request = _request(trace)
            highest_cap[request] = max(highest_cap.get(request, 0), trace.max_tokens or math.inf)
            if not trace.censored:
                finished.add(request)
        if is_replayed and (held or trace.censored):
            held.append(trace)
        else:
            yield trace

    def is_superseded(trace: Trace) -> bool:
        if trace.status == "cancelled" or not trace.max_tokens:
            return _request(trace) in finished
        return highest_cap.get(_request(trace), 0) > trace.max_tokens

    kept = [trace for trace in held if not (trace.censored and is_superseded(trace))]
    if dropped := len(held) - len(kept):
        report.note(f"Left out {plural(dropped, 'cut-off answer')} that another replay of the same request replaces.")
    yield from kept


def _request(trace: Trace) -> Hashable:
    """All that was sent, but for the cap."""
    settings = tuple(getattr(trace, name) for name in OPTIONS if name not in ("max_tokens", "thinking", "kind"))
    return request_key(trace), llm_key(trace.model or ""), trace.wants_thinking, settings


@dataclass(frozen=True)
class Selection:
    """The chosen traces, where they came from, and what to tell the user about them."""

    traces: list[Trace]  # failed requests included
    notes: list[str]
    is_sample: bool = False
    files: list[Path] = field(default_factory=list)


def _files_of(domain: str) -> tuple[list[Path], bool]:
    """A domain's files, and whether they are its bundled sample."""
    known = collected_domains()
    if files := [file for name in (known if domain == GENERAL else [domain]) for file in domain_files(name)]:
        return files, False
    sample = bundled("datasets") / domain / "traces.jsonl"
    if sample.is_file():
        return [sample], True
    samples = sorted(path.parent.name for path in bundled("datasets").glob("*/traces.jsonl"))
    flag = "" if domain == GENERAL else f" --domain {domain}"
    raise OutlenError(
        ("No traces have been collected yet. " if domain == GENERAL else f"There are no traces for '{domain}'. ")
        + f"Give a file, or add some with `outlen collect-traces{flag} ...` or `outlen import FILE{flag}`."
        + (f" Domains with traces: {', '.join(known)}." if known else "")
        + (f" To try a bundled sample: --domain {' or '.join(samples)}." if samples else "")
    )


LeftOut = list[tuple[str, str]]
"""For each filter, a sentence on what it left out, and a hint at what would have passed."""


def _in_domain(traces: Iterable[Trace], domain: str, left_out: LeftOut) -> Iterator[Trace]:
    others: Counter[str] = Counter()
    for trace in traces:
        if trace.domain and trace.domain.casefold() != domain.casefold():
            others[trace.domain] += 1
        else:
            yield trace
    if others:
        sentence = f"Left out {plural(others.total(), 'trace')} of other domains ({_commonest(others)})."
        left_out.append((sentence, "Name one of those with --domain, or leave --domain out to take all."))


def in_period(traces: Iterable[Trace], options: ReadOptions, left_out: LeftOut) -> Iterator[Trace]:
    """The traces that arrived within `options.since` and `options.until`."""
    start, end = period(options.since, options.until)
    undated, outside, newest = 0, 0, ""
    for trace in traces:
        if (arrival := trace.timestamp) is None:
            undated += 1
        elif start <= arrival < end:
            yield trace
        else:
            outside, newest = outside + 1, max(newest, trace.time or "")
    limits = {"--since": options.since, "--until": options.until}
    flags = " ".join(f"{flag} {value}" for flag, value in limits.items() if value is not None)
    if outside:
        sentence = f"Left out {plural(outside, 'trace')} outside {flags}."
        left_out.append((sentence, f"The newest is from {newest}. Give a longer period."))
    if undated:
        sentence = f"Left out {plural(undated, 'trace')} with no time, or one in the future."
        left_out.append((sentence, f"To use them, leave out {flags}."))


def _meeting(traces: Iterable[Trace], where: Sequence[str], left_out: LeftOut) -> Iterator[Trace]:
    conditions, unmatched = parse_where(where), 0
    others: dict[str, Counter[str]] = {name: Counter() for name in conditions}
    for trace in traces:
        found = {name: spell(field_value(trace, name)) for name in conditions}
        if all(found[name] in allowed for name, allowed in conditions.items()):
            yield trace
            continue
        unmatched += 1
        for name, value in found.items():
            if value and name not in ("prompt", "system") and len(others[name]) < 1000:
                others[name][value[:60]] += 1
    if unmatched:
        sentence = f"Left out {plural(unmatched, 'trace')} that did not match --where {' '.join(where)}."
        hints = [f"Values of {name}: {_commonest(values) or 'none'}." for name, values in others.items()]
        left_out.append((sentence, f"{' '.join(hints)} Correct --where."))


def matching(
    traces: Iterable[Trace], domain: str | None, where: Sequence[str], report: ReadReport, options: ReadOptions
) -> Iterator[Trace]:
    """Filter a stream. What was left out is noted in `report` at the end, or raised if that was everything."""
    left_out: LeftOut = []
    if domain and domain != GENERAL:
        traces = _in_domain(traces, domain, left_out)
    if options.since is not None or options.until is not None:
        traces = in_period(traces, options, left_out)
    traces = _meeting(traces, where, left_out) if where else iter(traces)
    first = next(traces, None)
    if first is None and left_out:
        raise OutlenError(" ".join(["No traces are left.", *map(" ".join, left_out)]))
    if first is None:
        raise OutlenError(" ".join([*report.details(), "In this data no rows were found. Give a file of traces."]))
    yield first
    yield from traces
    for sentence, _ in left_out:
        report.note(sentence)


def _commonest(values: Counter[str]) -> str:
    return ", ".join(value for value, _ in values.most_common(8)) + (", ..." if len(values) > 8 else "")


def stream_traces(
    paths: Data | None, domain: str | None, where: Sequence[str], options: ReadOptions | None, report: ReadReport
) -> tuple[list[Path], bool, Iterator[Trace]]:
    """The files, whether they are the bundled sample, and the chosen traces one at a time."""
    # Nothing is stored here, so any column can be asked about. Wrong usage is reported before a file is looked for.
    options = options or ReadOptions()
    options = replace(options, keep=(*options.keep, *parse_where(where)))
    data = paths_or_records(paths)
    files: list[Path] = []
    is_sample = False
    if not isinstance(data, Records):
        name, files = check_name(domain or GENERAL, "domain"), list_files(data)
        if not files:
            files, is_sample = _files_of(name)
            domain = None  # a file in a domain's folder belongs to that domain, whatever its rows say
        if is_sample:
            report.note(f"No traces have been collected for '{name}', so this uses the bundled sample.")
    traces = matching(iter_traces(files or data, options, report), domain, where, report, options)
    return files, is_sample, drop_superseded(traces, report)


def select_traces(
    paths: Data | None, domain: str | None = None, where: Sequence[str] = (), options: ReadOptions | None = None
) -> Selection:
    """From files, a DataFrame or records. With none, the traces collected for `domain`, or else its bundled sample."""
    report = ReadReport()
    files, is_sample, traces = stream_traces(paths, domain, where, options, report)
    return Selection(list(traces), report.lines(), is_sample, files)


def files_to_prune(paths: list[Path], domain: str | None) -> list[Path]:
    """The given files, or one domain's, or every domain's. Never a bundled sample."""
    if paths and domain:
        raise UsageError("Files and --domain both say what to prune. Give only one of them.")
    if paths:
        return list_files(paths)
    known = collected_domains()
    if domain and not domain_dir(domain).is_dir():
        raise OutlenError(f"There is no domain '{domain}'. Name one that has traces: {', '.join(known) or 'none has'}.")
    return [file for name in ([domain] if domain else known) for file in domain_files(name)]


def choose(data: Data | None, domain: str | None, where: Sequence[str], **options: Any) -> Selection:
    """`select_traces` for the Python API, which refuses sure mistakes. `options` are the fields of `ReadOptions`."""
    # A filter or a glob that matched nothing must not quietly turn into the collected traces.
    if isinstance(data, list | tuple) and not data:
        raise UsageError("The list of files or records is empty. To use a domain's traces, leave it out.")
    column: Any = data if getattr(data, "ndim", 0) == 1 else ()
    first = next(iter(column), None)
    if isinstance(first, str) and not os.path.exists(first):
        raise UsageError("This is one column. Give the whole DataFrame, with `prompt` and `output_tokens`.")
    return select_traces(data, domain, [where] if isinstance(where, str) else where, ReadOptions(**options))


def read_traces(
    data: Data | None = None,
    *,
    domain: str | None = None,
    where: Sequence[str] = (),
    since: Moment | None = None,
    until: Moment | None = None,
    columns: Mapping[str, str] | None = None,
    tokenizer: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    format: str | None = None,
    keep: Sequence[str] = (),
) -> "pandas.DataFrame":
    """Read traces into a DataFrame, which `train` and `evaluate` read back exactly.

    What the command would note, such as rows that were left out, comes as a warning.

    Args:
        data: Files in any format that `outlen import` reads, a DataFrame or records. Without it, the traces that
            were collected for `domain`.
        domain: Leave out the rows that are marked with another domain. "general" takes all.
        where: Conditions such as "model=llama3.2".
        since: Only traces from then on: an age such as "7d", a date or a time.
        until: Only traces up to then. A date includes its whole day.
        columns: The data's name for a trace's field, as in {"prompt": "Frage"}.
        tokenizer: A tokenizer.json or "hf:OWNER/MODEL", to count answers that have no count. Default: estimate.
        encoding: The files' encoding. Default: detect.
        decimal: "." or ",", where numbers such as 1.200 leave it open.
        format: "csv", "json", "parquet" or "text". Default: detect.
        keep: Other columns to keep although they hold sentences.

    Returns:
        A row for each trace, failed requests included, and a column for each field that any of them has.

    Raises:
        UsageError: An argument is not valid.
        OutlenError: A file cannot be read, or no trace is left.
    """
    with needs_extra("train"):
        import pandas
    reading = {"tokenizer": tokenizer, "encoding": encoding, "decimal": decimal, "format": format, "keep": keep}
    selection = choose(data, domain, where, since=since, until=until, columns=columns or {}, **reading)
    if selection.notes:
        warnings.warn("\n".join(selection.notes), stacklevel=2)
    frame = pandas.DataFrame([to_dict(trace) for trace in selection.traces])
    if "time" in frame:
        frame["time"] = pandas.to_datetime(frame["time"], utc=True, format="ISO8601", errors="coerce")
    # One missing value would turn a column of counts into floats.
    counts = fields_of_type(Count | None)
    frame = frame.astype({name: "Int64" for name in counts if name in frame and frame[name].hasnans})
    return frame[list(dict.fromkeys([*(name for name in FIELDS if name in frame), *frame.columns]))]
