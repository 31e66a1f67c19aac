"""Altered copies of training prompts, which teach `general` two things that its sources seldom show."""

import random
import re
from collections.abc import Sequence

from msgspec.structs import replace

from outlen.traces.record import Trace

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
_LIMITS = (
    "{prompt} Answer in {size}.",
    "{prompt} Use about {size}.",
    "In {size}: {prompt}",
    "{prompt} ({size})",
    "{prompt}\nLength: {size}",
)
# Each stated size, and the tokens that an obedient LLM would use. Most give up at about a thousand words.
_SIZES = {
    **{f"{n} words": 1.35 * n + 5 for n in (10, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500)},
    **{f"{n} words": 800 + n / 4 for n in (800, 1000, 1500, 2000)},
    **{"one sentence": 35, "two sentences": 60, "3 sentences": 90, "one paragraph": 140, "280 characters": 65},
}


def limited(traces: Sequence[Trace], count: int, seed: int) -> dict[int, Trace]:
    """Up to `count` short prompts that had full answers, with a length stated, by the original's row."""
    rng = random.Random(seed)
    fit = {
        trace.prompt: row
        for row, trace in enumerate(traces)
        if len(trace.prompt) < 200
        and re.fullmatch(r"[A-Za-z ,.?']+", trace.prompt)
        and (trace.output_tokens or 0) > 300
    }
    copies = {}
    for row in rng.sample(list(fit.values()), min(count, len(fit))):
        size, tokens = rng.choice(list(_SIZES.items()))
        prompt = rng.choice(_LIMITS).format(prompt=traces[row].prompt, size=size)
        copies[row] = Trace(prompt=prompt, output_tokens=round(tokens), source="limited")
    return copies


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
        copies[row] = replace(traces[row], prompt=prompt, source="wrapped")
    return copies
