"""Copies of training prompts inside retrieval templates, which teach `general` to look for the question."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from outlen.traces.record import Trace

SOURCE = "wrapped"

# Model-written, in the manner of common front ends.
_OPENINGS = (
    "Use the following context to answer the question at the end. If you can't tell from it, just say so.",
    "### Task:\nAnswer the user's query from the provided context, and cite the sources.\n\n### Guidelines:\n"
    "- If you are unsure, say so.\n- Respond in the same language as the query.",
    "You are a helpful assistant. The documents below were retrieved from the knowledge base.",
    "Context information is below.",
    "Answer the question based only on these passages.",
    "Here are some search results that may be relevant.",
    "",
)
_CONTEXTS = ("<context>\n{}\n</context>", "Context:\n{}", "----------\n{}\n----------", "[1] {}", "{}")
_QUESTIONS = (
    "Question: {}",
    "Question: {}\nAnswer:",
    "Question: {}\n\nHelpful answer:",
    "Query: {}\nAnswer: ",
    "<user_query>\n{}\n</user_query>",
    "### Question\n{}\n\n### Answer\n",
    "{}",
    "{}",
)


def wrapped(traces: Sequence[Trace], count: int, seed: int) -> dict[int, Trace]:
    """Up to `count` short prompts, wrapped, by the original's row. Long prompts stand in for retrieved text."""
    rng = random.Random(seed)
    filler = sorted({trace.prompt for trace in traces if len(trace.prompt) > 3000})
    short = list({trace.prompt: row for row, trace in enumerate(traces) if len(trace.prompt) < 300}.values())
    copies = {}
    for row in rng.sample(short, min(count, len(short))) if filler else ():
        text = rng.choice(filler)
        start = rng.randrange(400, len(text) - 2000)
        parts = [rng.choice(_CONTEXTS).format(text[start:][: rng.randrange(1000, 4000)])]
        parts.insert(rng.random() < 0.8, rng.choice(_QUESTIONS).format(traces[row].prompt))
        prompt = "\n\n".join([rng.choice(_OPENINGS), *parts]).lstrip()
        copies[row] = replace(traces[row], prompt=prompt, source=SOURCE)
    return copies
