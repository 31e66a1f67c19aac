"""`outlen bench predict` and `outlen bench features`: how fast outlen itself is."""

import re
from typing import Annotated

from outlen.cli.options import Input, Json, ModelRef, Zoo, option, reads_prompts
from outlen.cli.output import note, print_result
from outlen.cli.predict import prompt_rows
from outlen.common.display import Table
from outlen.common.home import DEFAULT_MODEL
from outlen.errors import UsageError, needs_extra
from outlen.importing.read import ReadOptions
from outlen.model import lexical

_UNITS = {None: 1, "k": 2**10, "m": 2**20}
_LARGEST = 64 * 2**20


@reads_prompts
def predict(
    ref: ModelRef = DEFAULT_MODEL,
    path: Input = None,
    seconds: Annotated[float, option("S", "Measure for this many seconds in all.", min=0.01, max=600)] = 5,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Measure how long a prediction takes from Python.

    For comparison, it also times a model of 900 trees, built as in the Clairvoyant scheduler's paper.
    Prompts from --input are joined or cut to each size.

    \b
      outlen bench predict
      outlen bench predict recipes --input prompts.txt
    """
    with needs_extra("train"):
        from outlen.bench import predict as bench
    from outlen.zoo.resolve import resolve

    found = resolve(ref, zoo)
    note(f"Using {found.describe()}.")
    result = bench.run(found, [row.prompt for row in prompt_rows(path, options)] if path else None, seconds)
    rows = [
        (row.name, f"{row.bytes:,}", f"{row.p50_us:.1f}", f"{row.p99_us:.1f}", f"{1 / row.share_of_trees:.1f}x")
        for row in result.rows
    ]
    print_result(
        result,
        as_json,
        Table("", ("", "bytes", "p50 us", "p99 us", "as fast as the trees"), rows),
        [
            f"The {result.variant} variant runs on the {result.engine} engine.",
            f"predict_many makes {result.predictions_per_s:,.0f} predictions a second at 1 KiB, on one core.",
        ],
    )


@reads_prompts
def features(
    path: Input = None,
    sizes: Annotated[
        str, option("LIST", "Time prompts of these sizes in bytes, where k means 1,024.")
    ] = "64,256,1k,4k,8k,16k,64k",
    seconds: Annotated[
        float, option("S", "Measure each row of the table for this many seconds.", min=0.001, max=60)
    ] = 0.4,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Measure how long it takes to compute the 19 features, for prompts of several sizes.

    For comparison, it also times a plain version that uses regular expressions.
    Prompts from --input are timed as they are, and then joined or cut to each size.

    \b
      outlen bench features
      outlen bench features --input prompts.txt --sizes 1k,8k
    """
    from outlen.bench import features as bench

    wanted = [_parse_size(size) for size in sizes.split(",")]
    rows = list(bench.run([row.prompt for row in prompt_rows(path, options)] if path else None, wanted, seconds))
    in_use = f"In use: the C kernel ({lexical.IMPLEMENTATION.removeprefix('c-')} path)."
    if lexical.IMPLEMENTATION == "python":
        in_use = "In use: the Python version. For the C kernel, install a C compiler and then reinstall outlen."
    header = ("text", "bytes", "p50 us", "p99 us", "MB/s", "regex p50 us", "regex p99 us", "speed-up")
    cells = []
    for row in rows:
        ours = (f"{row.outlen.p50_us:.2f}", f"{row.outlen.p99_us:.2f}", f"{row.outlen.mb_per_s:,.0f}")
        regex = (f"{row.baseline.p50_us:.2f}", f"{row.baseline.p99_us:.2f}")
        cells.append((row.text, f"{row.bytes:,}", *ours, *regex, f"{row.speedup:.1f}x"))
    print_result({"implementation": lexical.IMPLEMENTATION, "rows": rows}, as_json, in_use, Table("", header, cells))


def _parse_size(text: str) -> int:
    """The bytes in a size such as 256, 4k or 1MiB."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:([km])i?)?b?\s*", text.lower())
    size = int(match[1]) * _UNITS[match[2]] if match else 0
    if not 0 < size <= _LARGEST:
        raise UsageError(f"{text!r} is not a size. Give sizes from 1 byte to 64m, such as --sizes 256,1k,64k")
    return size
