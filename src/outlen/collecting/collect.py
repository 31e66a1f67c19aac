"""A whole `collect-traces --prompts` run: find the prompts and the backend, skip what is done, and replay the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlen.collecting.jobs import (
    DEFAULT_MAX_TOKENS,
    ReplayJob,
    first_prompts,
    make_jobs,
    replay,
    spread_out,
    unanswered_jobs,
)
from outlen.common.classes import LABELS, THRESHOLDS, class_of
from outlen.common.display import plural
from outlen.common.home import bundled, is_name
from outlen.errors import OutlenError
from outlen.importing.read import PromptRow, ReadOptions, ReadReport, read_prompts
from outlen.importing.select import stream_traces
from outlen.protocols.client.connection import Notify, connect
from outlen.protocols.client.sending import Address
from outlen.traces.masking import mask_trace
from outlen.traces.record import NOT_STORED, Trace
from outlen.traces.repeats import GAP
from outlen.traces.store import TraceWriter, default_file, traces_in
from outlen.traces.summary import summarize

_MOST_CUT_OFF = 0.1  # as a share of the answers


def pack_file(name: str) -> Path | None:
    """The bundled pack of that name. A file of that name comes first; a folder, such as a run's, does not."""
    pack = bundled("datasets") / name / "prompts.jsonl"
    return pack if is_name(name) and not Path(name).is_file() and pack.is_file() else None


def load_prompts(name: str, options: ReadOptions | None = None, report: ReadReport | None = None) -> list[PromptRow]:
    """Read the prompts of a file or a bundled pack that can be sent. Raises OutlenError if there are none."""
    path = pack_file(name) or Path(name)
    if name != "-" and not path.exists():
        packs = ", ".join(sorted(file.parent.name for file in bundled("datasets").glob("*/prompts.jsonl")))
        raise OutlenError(f"{name} is neither a file nor a bundled pack ({packs}). Check --prompts.")
    rows = [row for row in read_prompts(path, options, report) if row.prompt.strip() or row.shape.last_results]
    if not rows:
        raise OutlenError(f"{name} holds no prompts. Give one on each line, or CSV or JSONL with a 'prompt' column.")
    whole = list(filter(_is_whole, rows))
    if not whole:
        raise OutlenError(
            f"{name} holds only parts of its prompts, so none can be sent. Give the file that it came from."
        )
    if report and len(whole) < len(rows):
        report.note(f"Left out {plural(len(rows) - len(whole), 'row')} whose whole text is not in the file.")
    return whole


def _is_whole(row: PromptRow) -> bool:
    """Whether a row has all of its text. The answer to a part would be stored as the answer to the whole."""
    logged = row.logged
    return not (logged.clipped or row.prompt == NOT_STORED or GAP in row.prompt or GAP in (logged.system or ""))


@dataclass(frozen=True)
class ReplayOptions:
    """The options of `collect-traces --prompts`."""

    domain: str
    out: Path
    earlier: Sequence[Path]  # the files that may hold answers from an earlier run
    model: str | None
    system: str | None
    max_tokens: int | None
    samples: int
    limit: int | None  # of the prompts that this run sends
    concurrency: int
    timeout_s: float
    retries: int
    redact: bool


@dataclass
class ReplayCounts:
    """The counts of a replay, and the keys of its JSON. They grow as it goes, so a run that stops has them too."""

    server: str | None = None
    model: str | None = None
    total: int = 0
    resumed: int = 0  # answered in an earlier run
    deferred: int = 0  # left for a later run by the limit
    collected: int = 0
    failed: int = 0
    low_caps: int = 0  # requests whose cap leaves no room for a long answer
    truncated: int = 0
    cut_off: int = 0  # truncated too early to tell the class, and so not in `classes`
    estimated: int = 0
    uncounted: int = 0
    classes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LABELS, 0))
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def saved(self) -> int:
        return self.resumed + self.collected

    def add(self, trace: Trace) -> None:
        if trace.status != "ok":
            self.failed += 1
            self.errors[trace.error or trace.status] += 1
            return
        self.collected += 1
        self.truncated += trace.censored
        self.estimated += trace.count_source == "estimate"
        if trace.output_tokens is None:
            self.uncounted += 1
        elif trace.class_unknown:
            self.cut_off += 1
        else:
            self.classes[LABELS[class_of(trace.output_tokens)]] += 1


async def collect(
    address: Address,
    rows: Sequence[PromptRow],
    settings: ReplayOptions,
    counts: ReplayCounts,
    notify: Notify,
    on_progress: Callable[[], None],
) -> None:
    """Replay the rows that have no answer yet, and append each trace to `settings.out` as it ends.

    `on_progress` is called before the first request and after each trace. Raises OutlenError if the backend fails.
    """
    async with connect(address, settings.model, settings.timeout_s, notify, settings.retries) as connection:
        counts.server, counts.model = connection.backend.server_name, connection.backend.model
        jobs = make_jobs(rows, counts.model, settings.system, settings.max_tokens, settings.redact)
        if settings.limit:
            jobs = spread_out(jobs)
        left = unanswered_jobs(jobs, settings.samples, _replayed(settings.earlier), settings.domain)
        low_caps = _low_caps(jobs)
        counts.total = len(jobs) * settings.samples
        counts.resumed = counts.total - len(left)
        if settings.limit:
            left = first_prompts(left, settings.limit)
            counts.deferred = counts.total - counts.resumed - len(left)
        counts.low_caps = len(low_caps)
        if not left:
            return
        if low_caps:
            notify(
                f"The cap is {max(low_caps)} tokens or less for {plural(len(low_caps), 'prompt')}, and a long "
                f"answer has {THRESHOLDS[-1]} or more. To get whole lengths, use --max-tokens {DEFAULT_MAX_TOKENS}."
            )
        if counts.resumed:
            notify(f"Resuming: {counts.resumed:,} of {counts.total:,} answers are already there.")
        await connection.warm_up()
        counts.server = connection.backend.server_name  # the warm-up may have found it to be another kind
        for caution in connection.backend.cautions([job.chat for job in left]):
            notify(caution)
        with TraceWriter(settings.out) as writer:

            def record(trace: Trace) -> None:
                trace = mask_trace(trace, settings.redact)
                writer.write(trace)
                counts.add(trace)
                on_progress()

            on_progress()
            await replay(connection, left, record, settings.domain, settings.concurrency)


def _low_caps(jobs: Sequence[ReplayJob]) -> list[int]:
    caps = [job.chat.request.max_tokens for job in jobs]
    return [cap for cap in caps if cap and cap < THRESHOLDS[-1]]


def _replayed(files: Sequence[Path]) -> Iterator[Trace]:
    """The traces that earlier replays wrote."""
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            yield from traces_in(line for line in file if b"replay_key" in line)


@dataclass(frozen=True)
class NextStep:
    command: str | None  # only if it is worth running now
    advice: str | None


def next_step(settings: ReplayOptions, counts: ReplayCounts, train: str) -> NextStep:
    """What to do after a replay, judged on all the traces that the command `train` would read."""
    files = [] if settings.out == default_file(settings.domain) else [settings.out]
    try:
        summary = summarize(stream_traces(files, settings.domain, (), None, ReadReport())[2])
    except OutlenError as error:  # another of the domain's files is unreadable, which would stop `train` too
        return NextStep(None, str(error))
    if counts.low_caps and summary.cut_off > _MOST_CUT_OFF * summary.usable:
        return NextStep(
            None,
            f"Run the same command with --max-tokens {DEFAULT_MAX_TOKENS}. "
            "Its answers replace those that were cut off.",
        )
    if counts.deferred:
        more = f"Run the same command again to go on, or without --limit for the other {counts.total - counts.saved:,}."
        return NextStep(train if summary.can_train else None, more if summary.enough else f"{summary.verdict} {more}")
    if counts.failed and not summary.can_train:
        return NextStep(None, f"Run the same command again to retry the {counts.failed:,} that failed.")
    advice = [] if summary.enough else [summary.verdict]
    if counts.failed:
        advice.append(f"{plural(counts.failed, 'request')} failed, which the same command would retry.")
    return NextStep(train if summary.can_train else None, " ".join(advice) or None)
