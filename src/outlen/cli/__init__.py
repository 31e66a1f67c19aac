"""The `outlen` command. Each command imports what is heavy only when it runs, so that --help is quick."""

import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import outlen
from outlen.cli import bench, collect, evaluate, predict, release, serve, simulate, timings, traces, train, zoo
from outlen.cli.options import Command, switch
from outlen.cli.output import err, printable
from outlen.cli.strict import make_strict
from outlen.errors import OutlenError, UsageError

TOPICS = {
    "Make a predictor": ("collect-traces", "import", "traces", "train", "publish"),
    "Serve with it": ("serve", "waits", "refresh"),
    "Try it": ("predict", "evaluate", "simulate"),
}


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands, each with its whole first sentence. The top ones go by topic, in the order of use."""
        left = {name: command for name, command in self.commands.items() if not command.hidden}
        width = max(map(len, left))
        topics = {"Commands": list(left)} if ctx.parent else {**TOPICS, "More": sorted(left)}
        for topic, names in topics.items():
            rows = [(name.ljust(width), left.pop(name).get_short_help_str(200)) for name in names if name in left]
            with formatter.section(topic):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, which hold prompts
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _add(group: typer.Typer, *commands: Command) -> None:
    """Add commands to a group. Each is named after its function."""
    for command in commands:
        group.command(command.__name__.rstrip("_").replace("_", "-"))(command)


_add(app, collect.collect_traces, traces.import_, train.train, release.publish, train.refresh, train.ui)
_add(app, serve.serve, simulate.waits, predict.predict, predict.features, evaluate.evaluate, simulate.simulate)
_zoo = typer.Typer(cls=_Commands, no_args_is_help=True, help="List, rank, fetch, check and release published models.")
_add(_zoo, zoo.list_, evaluate.rank, zoo.show, zoo.pull, release.promote, release.rollback, zoo.history)
_add(_zoo, zoo.verify, zoo.export, release.reindex, release.remove, release.remove_hashes)
_bench = typer.Typer(
    cls=_Commands, no_args_is_help=True, help="Measure outlen's own speed, or an LLM server's under load."
)
_add(_bench, timings.predict, timings.features, bench.load, bench.sweep)
app.add_typer(traces.group, name="traces")
app.add_typer(_zoo, name="zoo")
app.add_typer(_bench, name="bench")
make_strict(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"outlen {outlen.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, switch("--version", "Print the version.", callback=_print_version)] = False,
) -> None:
    """Predict how long an LLM's answer will be, so that short requests can go first.

    To make a predictor, collect traces from your LLM, train on them and publish the result:

    \b
      outlen collect-traces --backend http://localhost:11434 --model llama3.2 --prompts recipes --domain recipes
      outlen train --domain recipes
      outlen publish <the folder that train printed>

    To cut the waits on a running server, put outlen in front of it. The page /outlen/ shows whether that helps:

    \b
      outlen serve --backend http://localhost:11434 --domain chat --learn
    """


def main(args: list[str] | None = None) -> None:
    """Run the command line. A user's mistake ends in one message and an exit status, never in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale can't spell must not end in a traceback
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=args, prog_name="outlen")
    except BrokenPipeError:
        # The reader (head, say) left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (OutlenError, OSError) as error:
        err.print(f"Error: {printable(_describe(error))}", style="red")
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path, its permissions and the free space."
    return str(error)
