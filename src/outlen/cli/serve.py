"""`outlen serve`, and the `--listen` side of `outlen collect-traces`: one proxy, with and without a queue."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlen.cli import common
from outlen.cli.collect import finite
from outlen.cli.common import Json, VariantName, Zoo, note, print_json, printable, warn
from outlen.common.home import check_name
from outlen.errors import UsageError, needs_extra
from outlen.scheduling.policy import DEFAULT_AGEING

if TYPE_CHECKING:
    from outlen.proxy.notices import Notices
    from outlen.proxy.recorder import Recorder

FOLLOW_EVERY_S = 5.0


def register(app: typer.Typer, bench: typer.Typer) -> None:
    app.command(context_settings={"allow_extra_args": True})(serve)


def serve(
    context: typer.Context,
    backend: Annotated[list[str], typer.Option(metavar="URL...", help="An LLM server. Give several for replicas.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients connect.")] = "127.0.0.1:11435",
    model: Annotated[
        str, typer.Option("--model", metavar="MODEL", help="The predictor. A name or name@alias is followed.")
    ] = "general",
    slots: Annotated[int, typer.Option(metavar="N", min=1, help="Requests at once, for each replica.")] = 1,
    max_queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait. More get 429.")] = 512,
    ageing: Annotated[
        float,
        typer.Option(
            metavar="RATE", min=0, max=1e6, callback=finite, help="Seconds of work forgiven for each second waited."
        ),
    ] = DEFAULT_AGEING,
    stall_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", min=0.001, callback=finite, help="Cut off an answer that begins, then stalls this long."
        ),
    ] = 600,
    shadow: Annotated[bool, typer.Option("--shadow", help="Predict and measure, but keep arrival order.")] = False,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Append a trace for each request.")] = None,
    domain: Annotated[
        str | None, typer.Option(metavar="D", help="Record for this domain; without --record, into its own file.")
    ] = None,
    redact: Annotated[
        bool, typer.Option("--redact", help="Mask e-mail addresses, phone numbers and keys in the traces.")
    ] = False,
    retain: Annotated[str | None, typer.Option(metavar="AGE", help="Delete traces older than this: 30d.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept this Host name too. Repeatable.")
    ] = None,
    zoo: Zoo = None,
    variant: VariantName = None,
    as_json: Json = False,
) -> None:
    """Queue requests in front of LLM servers, and serve the shortest first.

    Point clients at --listen and change nothing else. /metrics is for Prometheus, /health for a load balancer.

    \b
      outlen serve --backend http://localhost:11434 --listen 127.0.0.1:11435
      outlen serve --backend http://localhost:11434 --shadow --domain chat --retain 30d
      outlen serve --backend http://localhost:8081 http://localhost:8082 --slots 4 --model recipes@production
    """
    with needs_extra("serve"):
        from outlen.inference.following import follow
        from outlen.proxy import running
        from outlen.proxy.notices import Notices
        from outlen.proxy.scheduler import Scheduler, ServeOptions

    # An option takes one value, so the rest of `--backend URL URL` arrives as arguments.
    if stray := [argument for argument in context.args if ":" not in argument]:
        raise UsageError(f"Unexpected argument {stray[0]!r}. The predictor goes after --model; a backend is a URL.")
    recording = record is not None or domain is not None
    if not recording and (redact or retain is not None):
        raise UsageError("--redact and --retain apply to traces. Add --record FILE or --domain D.")
    notices = Notices(note, warn)
    route = running.plan(listen, [*backend, *context.args], allow_host or [])
    with _library_log(notices), follow(model, zoo=zoo, variant=variant, interval=FOLLOW_EVERY_S) as follower:
        order = "arrival order (--shadow)" if shadow else f"shortest first, with ageing {ageing:g}"
        note(f"Predicting with {follower.model.found.describe()} ({follower.model.variant}); serving in {order}.")
        recorder = _recorder(record, domain, redact, retain, notices) if recording else None
        settings = ServeOptions(slots=slots, max_queue=max_queue, ageing=ageing, shadow=shadow, stall_s=stall_timeout)
        gate = partial(Scheduler, follower=follower, settings=settings, notices=notices, recorder=recorder)
        ended = running.run(route, notices, recorder, gate)
    _report(ended, recorder, record, domain, as_json)


def record_live(
    *,
    backend: str,
    listen: str,
    domain: str,
    out: Path | None,
    allow_hosts: Sequence[str],
    redact: bool,
    retain: str | None,
    as_json: bool,
) -> None:
    """`outlen collect-traces --listen`."""
    with needs_extra("collect"):
        from outlen.proxy import running
        from outlen.proxy.notices import Notices

    notices = Notices(note, warn)
    route = running.plan(listen, [backend], allow_hosts)
    recorder = _recorder(out, domain, redact, retain, notices)
    _report(running.run(route, notices, recorder), recorder, out, domain, as_json)


def _recorder(
    file: Path | None, domain: str | None, redact: bool, retain: str | None, notices: "Notices"
) -> "Recorder":
    from outlen.proxy.recorder import Recorder
    from outlen.traces.prune import parse_age
    from outlen.traces.store import check_target, default_file

    if domain is not None:
        check_name(domain, "domain")
    retain_s = None if retain is None else parse_age(retain)
    if retain_s == 0:
        raise UsageError("--retain 0 would delete every trace as it is written. Give an age such as 30d.")
    if file:
        check_target(file)
    path = file or default_file(domain or "general")
    recorder = Recorder(path, notices, domain=domain, masked=redact, retain_s=retain_s)
    note(f"Recording to {recorder.path}")
    if retain is not None:
        where = f"every file of the domain '{recorder.retained_domain}'" if recorder.retained_domain else "that file"
        note(f"Traces older than {retain} are deleted from {where}.")
    return recorder


def _report(
    ended: dict[str, int], recorder: "Recorder | None", file: Path | None, domain: str | None, as_json: bool
) -> None:
    result: dict[str, Any] = {"requests": sum(ended.values()), **ended}
    lines = [f"Served {result['requests']:,} requests: " + ", ".join(f"{n:,} {how}" for how, n in ended.items()) + "."]
    if recorder:
        train = shlex.join(["outlen", "train", *([str(file)] if file else []), "--domain", domain or "general"])
        result |= {"file": str(recorder.path), "domain": domain, "recorded": recorder.written, "lost": recorder.lost}
        lines.append(f"Recorded {recorder.written:,} traces in {recorder.path}")
        lines += [f"Next: {train}"] if recorder.written else []
        if recorder.lost:
            warn(f"{recorder.lost:,} traces could not be written.")
    if as_json:
        print_json(result)
    else:
        common.out.print(printable("\n".join(lines)))


@contextmanager
def _library_log(notices: "Notices") -> Iterator[None]:
    """Show what `follow` logs: each change of model, and why one was refused."""

    class ToNotices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notices.note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    logger, handler = logging.getLogger("outlen"), ToNotices()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
