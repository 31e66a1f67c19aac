"""`outlen serve`, and the `--listen` side of `outlen collect-traces`: one proxy, with and without a queue."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlen.cli import output
from outlen.cli.config import read_config
from outlen.cli.options import SEVERAL_URLS, Json, Redact, ShareLogin, TrustProxy, VariantName, Zoo, finite
from outlen.cli.output import note, print_json, printable, warn
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import needs_extra
from outlen.proxy.options import ServeOptions
from outlen.scheduling.policy import DEFAULT_AGEING, DEFAULT_MAX_OVERTAKE_S, DEFAULT_MAX_QUEUE

if TYPE_CHECKING:
    from outlen.proxy.running import Listener


def register(app: typer.Typer, bench: typer.Typer) -> None:
    app.command()(serve)


def serve(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            is_eager=True,
            callback=read_config,
            help="Read options and clients from this TOML file. Changes to its clients apply at once.",
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar=SEVERAL_URLS,
            help="The LLM server's address. Give several for replicas, or none to serve only predictions.",
        ),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Accept clients at this address.")
    ] = "127.0.0.1:11435",
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help=f"Predict with this model, and follow its changes. Default: {DEFAULT_MODEL}, "
            "or with --learn the domain's own.",
        ),
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Run this many requests at once on each loaded LLM. Default: as many as the backend runs.",
        ),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Let this many requests wait. Any more get HTTP 429.")
    ] = DEFAULT_MAX_QUEUE,
    max_overtake: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0,
            callback=finite,
            help="Limit a request's wait to about twice its wait in arrival order, plus this many seconds.",
        ),
    ] = DEFAULT_MAX_OVERTAKE_S,
    priority: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLIENT=LEVEL",
            help="Give key:KEY, user:NAME or address:IP the priority high, normal or low. Repeatable.",
        ),
    ] = None,
    allow_high: Annotated[
        list[str] | None,
        typer.Option(metavar="CLIENT", help="Let this client, or * for all, send X-Outlen-Priority: high. Repeatable."),
    ] = None,
    ageing: Annotated[
        float,
        typer.Option(
            metavar="RATE",
            min=0,
            max=1e6,
            callback=finite,
            help="For each second that a request waits, count it as this many seconds shorter.",
        ),
    ] = DEFAULT_AGEING,
    stall_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0.001,
            callback=finite,
            help="Cut off an answer that has begun and then stays silent for this long.",
        ),
    ] = 600,
    shadow: Annotated[bool, typer.Option("--shadow", help="Predict and measure, but keep arrival order.")] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a trace of each request to this file.")
    ] = None,
    domain: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Record traces for this domain. Without --record, they go to the domain's own file."
        ),
    ] = None,
    adapt: Annotated[
        bool, typer.Option("--adapt/--no-adapt", help="Correct the predictor after each answer, in memory.")
    ] = True,
    learn: Annotated[
        bool,
        typer.Option(
            "--learn",
            help="Also record for 30 days, retrain, and publish and use what is better. Needs --domain.",
        ),
    ] = False,
    redact: Redact = False,
    retain: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete recorded traces older than this, such as 30d.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also accept requests for this host name. Repeatable.")
    ] = None,
    trust_proxy: TrustProxy = None,
    share_login: ShareLogin = False,
    zoo: Zoo = None,
    variant: VariantName = None,
    as_json: Json = False,
) -> None:
    """Queue requests in front of LLM servers, and serve the shortest first.

    Point clients at --listen and change nothing else. /metrics is for Prometheus, /health for a load balancer.

    \b
      outlen serve --backend http://localhost:11434 --listen 127.0.0.1:11435
      outlen serve --backend http://localhost:11434 --shadow --domain chat --retain 30d
      outlen serve --backend http://localhost:11434 --domain chat --learn
      outlen serve --backend http://localhost:11434 --priority user:nightly-report=low
      outlen serve --backend http://localhost:8081 http://localhost:8082 --slots 4 --model recipes@production
      outlen serve --config outlen.toml
    """
    flags = {name: value for name, value in locals().items() if name not in ("context", "config", "as_json")}
    with needs_extra("serve"):
        from outlen.proxy import server
        from outlen.proxy.notices import Notices

    options = ServeOptions(**{name: value for name, value in flags.items() if value is not None})
    _report(server.serve(options, Notices(note, warn), context.obj), options, as_json)


def record_live(options: ServeOptions, as_json: bool) -> None:
    """`outlen collect-traces --listen`."""
    with needs_extra("collect"):
        from outlen.proxy.notices import Notices
        from outlen.proxy.running import Listener

    listener = Listener(options, Notices(note, warn))
    listener.run()
    _report(listener, options, as_json)


def _report(listener: "Listener", options: ServeOptions, as_json: bool) -> None:
    ended, recorder, file, domain = listener.ended, listener.recorder, options.record, options.domain
    result: dict[str, Any] = {"requests": sum(ended.values()), **ended}
    lines = [f"Served {result['requests']:,} requests: " + ", ".join(f"{n:,} {how}" for how, n in ended.items()) + "."]
    if recorder:
        train = ["outlen", "train", *([str(file)] if file else []), *(["--domain", domain] if domain else [])]
        result |= {"file": str(recorder.path), "domain": domain, "recorded": recorder.written, "lost": recorder.lost}
        lines.append(f"Recorded {recorder.written:,} traces in {recorder.path}")
        if recorder.written and not options.learn:
            lines.append(f"Next: {shlex.join(train)}")
        if recorder.lost:
            warn(f"{recorder.lost:,} traces could not be written.")
    if as_json:
        print_json(result)
    else:
        output.out.print(printable("\n".join(lines)))
