"""`outlen predict` and `outlen features`."""

import csv
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from outlen.cli.options import Input, Json, ModelRef, VariantName, Zoo, argument, option, reads_prompts, switch
from outlen.cli.output import note, print_blocks, print_json, printable
from outlen.common.display import Table, shorten
from outlen.errors import OutlenError, UsageError
from outlen.importing.read import PromptRow, ReadOptions, ReadReport, read_prompts
from outlen.model import lexical
from outlen.protocols.requests.llm_names import llm_key

_ROW = "{:<7}{:>9}{:>7}  {:>6}{:>7}{:>6}  {}"


@reads_prompts
def predict(
    ref: ModelRef,
    text: Annotated[str | None, argument("[TEXT]", "The prompt to predict for.")] = None,
    path: Input = None,
    variant: VariantName = None,
    llm: Annotated[
        str | None, option("NAME", "Predict for this LLM. Default: the one that each request names.")
    ] = None,
    thinking: Annotated[
        bool | None,
        switch(
            "--thinking/--no-thinking",
            "Say whether the LLM thinks before it answers. Default: what each request asks for.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, option("N", "Predict no more than this many tokens. Default: each request's own cap.", min=1)
    ] = None,
    explain: Annotated[
        bool, switch("--explain", "Show the words and counts that raised and lowered each prediction.")
    ] = False,
    zoo: Zoo = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Predict how long the answer to a prompt will be.

    With --input, it prints one line for each prompt, in the file's order. A row of that file may be a whole request.
    A conversation gives a line for each answer that has `output_tokens`.

    \b
      outlen predict bundled/general "Plan a week of dinners"
      outlen predict bundled/general "Explain tides in 50 words" --explain
      outlen predict recipes@production --input prompts.txt --json
    """
    from outlen.model.model import load

    rows = _given_prompts(text, path, options)
    model = load(ref, variant, zoo)
    note(f"Using {model.found.describe()}, {model.variant} variant, {model.engine} engine.")
    unknown = set()
    for count, row in enumerate(rows):
        shape = row.shape
        name = llm or shape.llm
        if name and llm_key(name) not in unknown and not model.knows_llm(name):
            unknown.add(llm_key(name))
            note(f"{model.found.ref} knows nothing of the LLM {shorten(name, 80)!r}, and predicts for a typical one.")
        if explain:
            why = model.explain(shape, max_tokens=max_tokens, llm=llm, thinking=thinking)
            if as_json:
                fields = asdict(why)
                print_json(fields.pop("prediction") | fields)
            else:
                if count:
                    print()
                print_blocks([shorten(row.prompt, 100)], *why.blocks())
            continue
        said = model.predict(shape, max_tokens=max_tokens, llm=llm, thinking=thinking)
        if as_json:
            print_json(said)
            continue
        if not count:
            print(_ROW.format("label", "expected", "p90", "short", "medium", "long", "prompt"))
        cells = [f"{said.expected_tokens:.0f}", f"{said.p90_tokens:.0f}", *(f"{p:.0%}" for p in said.probabilities)]
        print(_ROW.format(said.label, *cells, printable(shorten(row.prompt, 60))))


@reads_prompts
def features(
    text: Annotated[str | None, argument("[TEXT]", "The prompt to describe.")] = None,
    path: Input = None,
    as_json: Json = False,
    *,
    options: ReadOptions,
) -> None:
    """Print the 19 numbers by which the lexical19 variant describes a prompt.

    With --input it prints CSV, and with --json one line for each prompt, both in input order.

    \b
      outlen features "Explain how a roux thickens a sauce, briefly"
      outlen features --input prompts.txt --json
    """
    rows = map(lexical.extract, (row.prompt for row in _given_prompts(text, path, options)))
    if as_json:
        for row in rows:
            print_json(dict(zip(lexical.NAMES, row, strict=True)))
    elif path:
        first = next(rows)  # so that a bad file prints no header
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([lexical.NAMES, first])
        writer.writerows(rows)
    else:
        print_blocks(Table("", ("", ""), list(zip(lexical.NAMES, map(str, next(rows)), strict=True))))


def _given_prompts(text: str | None, path: Path | None, options: ReadOptions) -> Iterable[PromptRow]:
    if (text is None) == (path is None):
        raise UsageError('Give either a prompt in quotes, such as "Why is the sky blue?", or --input FILE.')
    return prompt_rows(path, options) if path else [PromptRow(text or "")]


def prompt_rows(path: Path, options: ReadOptions) -> Iterator[PromptRow]:
    """Yield the prompts of --input, then print the reader's notes. Raises OutlenError if there are none."""
    report = ReadReport()
    found = False
    for row in read_prompts(path, options, report):
        found = True
        yield row
    note(*report.lines())
    if not found:
        raise OutlenError(f"{path} holds no prompts. Give text lines, or CSV or JSONL with a 'prompt' column.")
