"""`outlen serve`, and the `--listen` side of `outlen collect-traces`: one proxy, with and without a queue."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlen.cli.config import read_config
from outlen.cli.options import (
    Ageing,
    Json,
    MaxOvertake,
    Redact,
    ShareLogin,
    TrustProxy,
    VariantName,
    Zoo,
    from_flags,
    option,
    switch,
)
from outlen.cli.output import note, print_result, warn
from outlen.cli.strict import SEVERAL_URLS
from outlen.common.display import plural
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import needs_extra
from outlen.proxy.options import ServeOptions

if TYPE_CHECKING:
    from outlen.proxy.running import Listener


def serve(
    context: typer.Context,
    config: Annotated[
        Path | None,
        option(
            "FILE",
            "Read options and clients from this TOML file. Changes to its clients apply at once.",
            is_eager=True,
            callback=read_config,
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        option(SEVERAL_URLS, "The LLM server's address. Give several for replicas, or none to serve only predictions."),
    ] = None,
    listen: Annotated[str, option("HOST:PORT", "Accept clients at this address.")] = ServeOptions.listen,
    model: Annotated[
        str | None,
        option(
            "MODEL",
            f"Predict with this model, and follow its changes. Default: {DEFAULT_MODEL}, "
            "or with --learn the domain's own.",
            "--model",
        ),
    ] = None,
    slots: Annotated[
        int | None,
        option("N", "Run this many requests at once on each loaded LLM. Default: as many as the backend runs.", min=1),
    ] = None,
    max_queue: Annotated[
        int, option("N", "Let this many requests wait. Any more get HTTP 429.", min=0)
    ] = ServeOptions.max_queue,
    max_overtake: MaxOvertake = ServeOptions.max_overtake,
    priority: Annotated[
        list[str] | None,
        option("CLIENT=LEVEL", "Give key:KEY, user:NAME or address:IP the priority high, normal or low. Repeatable."),
    ] = None,
    allow_high: Annotated[
        list[str] | None, option("CLIENT", "Let this client, or * for all, send X-Outlen-Priority: high. Repeatable.")
    ] = None,
    ageing: Ageing = ServeOptions.ageing,
    stall_timeout: Annotated[
        float, option("SECONDS", "Cut off an answer that has begun and then stays silent for this long.", min=0.001)
    ] = ServeOptions.stall_timeout,
    shadow: Annotated[bool, switch("--shadow", "Predict and measure, but keep arrival order.")] = False,
    record: Annotated[Path | None, option("FILE", "Append a trace of each request to this file.")] = None,
    domain: Annotated[
        str | None, option("NAME", "Record traces for this domain. Without --record, they go to the domain's own file.")
    ] = None,
    adapt: Annotated[bool, switch("--adapt/--no-adapt", "Correct the predictor after each answer, in memory.")] = True,
    learn: Annotated[
        bool, switch("--learn", "Also record for 30 days, retrain, and publish and use what is better. Needs --domain.")
    ] = False,
    redact: Redact = False,
    retain: Annotated[str | None, option("AGE", "Delete recorded traces older than this, such as 30d.")] = None,
    allow_host: Annotated[
        list[str] | None, option("NAME", "Also accept requests for this host name. Repeatable.")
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
    with needs_extra("serve"):
        from outlen.proxy import server
        from outlen.proxy.notices import Notices

    options = from_flags(ServeOptions, context, record=record)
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
    counts = ", ".join(f"{count:,} {how}" for how, count in ended.items())
    lines = [f"Served {plural(result['requests'], 'request')}: {counts}."]
    if recorder:
        train = ["outlen", "train", *([str(file)] if file else []), *(["--domain", domain] if domain else [])]
        result |= {"file": str(recorder.path), "domain": domain, "recorded": recorder.written, "lost": recorder.lost}
        lines.append(f"Recorded {plural(recorder.written, 'trace')} in {recorder.path}")
        if recorder.written and not options.learn:
            lines.append(f"Next: {shlex.join(train)}")
        if recorder.lost:
            warn(f"{plural(recorder.lost, 'trace')} could not be written. The warnings above say why.")
    print_result(result, as_json, lines)
