"""What `outlen.Learner` gains over its model: python benchmarks/adapting.py DATA [PART...]

training/README.md says what DATA holds. Each request is predicted before it is learnt from. Eight conversations are
open at once, and an answer comes four requests late. Where a set asks several LLMs the same thing, one answer is kept.
A gain is in tau within each LLM, and is the mean of several shuffles. Constants were chosen on the tuned sets, and
on the training files of eight held-out sources.
"""

import argparse
import gzip
import json
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import outlen
from outlen.common.classes import class_of
from outlen.evaluation.metrics import tau_within
from outlen.protocols.requests.parser import parse
from outlen.protocols.requests.shape import Request, shape_of

TUNED = (
    *("unseen/oasst1", "unseen/alpaca_eval", "domains/unseen/flask", "domains/unseen/multi_calmqa"),
    *(f"conversations/unseen/{name}" for name in ("arena_multi", "multichallenge", "faithjudge", "bfcl")),
    *("conversations/test/mini_swe", "conversations/test/support"),
)
HELD_OUT = (
    *(f"conversations/test/{name}" for name in ("agentdojo", "chatdev", "llmbar", "wildchat_multi")),
    *(f"domains/test/{name}" for name in ("maths", "think_medical", "think_simpleqa", "zh_complexbench", "zh_legal")),
    "suites/seqsched/train",
)
OPEN, LATE, REQUESTS = 8, 4, 1000
SPANS = (slice(0, 50), slice(50, 200), slice(200, REQUESTS))


@dataclass(frozen=True)
class Answer:
    request: Request
    tokens: int
    cut_off: bool = False
    client: str | None = None


@cache
def tasks_of(file):
    """For each task, the rows that hold it: one for each LLM or try."""
    tasks = defaultdict(list)
    with gzip.open(file) as lines:
        for row in map(json.loads, lines):
            asked = row.get("prompt") or next(one["content"] for one in row["messages"] if one["role"] == "user")
            tasks[row.get("group") if "messages" in row else None, str(asked)].append(row)
    return list(tasks.values())


def answers_of(row):
    if "messages" not in row:
        body = {name: row.get(name) for name in ("prompt", "system", "model")} | {"think": row.get("thinking")}
        yield Answer(parse(body), row["output_tokens"], row.get("finish_reason") == "length")
        return
    for at, message in enumerate(row["messages"]):
        if message.get("output_tokens"):
            body = {"model": row.get("model"), "messages": row["messages"][:at], "tools": row.get("tools")}
            yield Answer(parse(body), message["output_tokens"])


@cache
def traffic(data, name, seed):
    """A set's first requests in one shuffle."""
    rng = random.Random(seed)
    rows = [rng.choice(task) for task in tasks_of(data / f"{name}.jsonl.gz")]
    rng.shuffle(rows)
    running, answers = [], []
    while (rows or running) and len(answers) < REQUESTS:
        while rows and len(running) < OPEN:
            running.append(answers_of(rows.pop()))
        conversation = rng.choice(running)
        if answer := next(conversation, None):
            answers.append(answer)
        else:
            running.remove(conversation)
    return answers


@dataclass(frozen=True)
class Played:
    answers: list[Answer]
    own: list[outlen.Prediction]  # the model's
    adapted: list[outlen.Prediction]

    def only(self, rows):
        columns = (self.answers, self.own, self.adapted)
        return Played(*(np.array(column, object)[rows].tolist() for column in columns))

    def tau(self, predictions, run=REQUESTS):
        """Within each LLM, and each `run` of requests."""
        tokens, cut_off = zip(*[(one.tokens, one.cut_off) for one in self.answers], strict=True)
        llms = [f"{one.request.llm} {one.request.thinking} {at // run}" for at, one in enumerate(self.answers)]
        return tau_within([one.expected_tokens for one in predictions], tokens, llms, cut_off) or 0.0

    def gain(self, span, run=REQUESTS):
        part = self.only(span)
        return part.tau(part.adapted, run) - part.tau(part.own, run) if len(part.answers) >= 50 else np.nan

    def ratio(self):
        return sum(one.expected_tokens for one in self.adapted) / sum(one.tokens for one in self.answers)

    def coverage(self):
        return np.mean([said.p90_tokens >= one.tokens for one, said in zip(self.answers, self.adapted, strict=True)])

    def log_loss(self, predictions):
        pairs = zip(self.answers, predictions, strict=True)
        return -np.mean(np.log([max(said.probabilities[class_of(one.tokens)], 1e-6) for one, said in pairs]))


def play(model, answers, recorded=0, changes=None):
    """The first `recorded` requests are known only as traces are, without their turns.

    If `model` is a follower, `changes` holds the models that it takes, by the number of the request.
    """
    learner, encoded, adapted = outlen.Learner(model), [], []
    for at, one in enumerate(answers):
        if changes and at in changes:
            model.model = changes[at]
        turns = one.request.turns if at >= recorded else ()
        encoded.append(learner.encode(shape_of(one.request), turns, one.client))
        adapted.append(learner.predict_encoded(encoded[at]))
        if at >= LATE:
            learner.learn_encoded(encoded[at - LATE], answers[at - LATE].tokens, answers[at - LATE].cut_off)
    return Played(answers, [one.own for one in encoded], adapted)


@dataclass(frozen=True)
class Bench:
    data: Path
    model: outlen.Model
    shuffles: int

    def streams(self, name):
        return [traffic(self.data, name, seed) for seed in range(self.shuffles)]


def table(title, columns, rows):
    """Print each row's mean over its shuffles. Then print the mean of the rows, and how far chance moves one row."""

    def show(name, figures):
        print(f"{name:<42}" + "".join(f"{figure:>11.3f}" for figure in figures), flush=True)

    print(f"\n{title:<42}" + "".join(f"{column:>11}" for column in columns))
    means, errors = [], []
    for name, figures in rows:
        means.append(np.mean(figures, axis=0))
        errors.append(np.std(figures, axis=0) / np.sqrt(max(len(figures) - 1, 1)))
        show(name, means[-1])
    show("mean", np.nanmean(means, axis=0))
    show("mean standard error of a row", np.nanmean(errors, axis=0))


def gains(bench, title, names):
    """The column "nearby" is the gain from request 51 on, among requests within runs of 50, as a queue meets them."""

    def figures(answers):
        played = play(bench.model, answers)
        order = len(answers), played.tau(played.own), *map(played.gain, SPANS), played.gain(slice(50, None), run=50)
        if len(answers) < 250:
            return *order, *[np.nan] * 4
        late = played.only(SPANS[-1])
        return *order, late.ratio(), late.coverage(), late.log_loss(late.own), late.log_loss(late.adapted)

    columns = ("requests", "own tau", "1-50", "51-200", "201-1,000", "nearby", "sum", "p90", "own loss", "log loss")
    table(title, columns, ((name, list(map(figures, bench.streams(name)))) for name in names))


def tuned(bench):
    gains(bench, "Tuned sets", TUNED)


def held_out(bench):
    gains(bench, "Held-out sets", HELD_OUT)


def interleave(streams, seed):
    """The streams as one, and the number of the stream that each answer came from."""
    order = [number for number, stream in enumerate(streams) for _ in stream]
    random.Random(seed).shuffle(order)
    rests = list(map(iter, streams))
    return [next(rests[number]) for number in order], np.array(order)


def mixed(bench, groups=(TUNED[::2], TUNED[1::2])):
    for names in groups:
        rows = defaultdict(list)
        for seed, streams in enumerate(zip(*map(bench.streams, names), strict=True)):
            answers, order = interleave(streams, seed)
            named = [replace(one, client=names[number]) for one, number in zip(answers, order, strict=True)]
            together = play(bench.model, answers), play(bench.model, named)
            for number, name in enumerate(names):
                runs = play(bench.model, streams[number]), *(played.only(order == number) for played in together)
                rows[name].append([played.gain(SPANS[-1]) for played in runs])
        table("Five through one learner, 201-1,000", ("alone", "together", "as clients"), rows.items())


def level(bench):
    """The sum of the answers over that of the predictions, once every answer from the 400th on is longer or shorter."""
    names = [name for name in TUNED if len(bench.streams(name)[0]) >= 600]
    spans = (slice(300, 400), slice(400, 420), slice(420, 450), slice(450, 500), slice(500, 600))

    def figures(answers, factor):
        changed = answers[:400] + [replace(one, tokens=one.tokens * factor) for one in answers[400:600]]
        played = play(bench.model, changed)
        return [1 / played.only(span).ratio() for span in spans]

    for factor in (2, 0.5, 1.3):
        rows = ((name, [figures(answers, factor) for answers in bench.streams(name)]) for name in names)
        table(f"Lengths times {factor}", ("before", "1-20", "21-50", "51-100", "101-200"), rows)


def sudden(bench):
    """The gain on one set, straight after 500 requests of another."""
    spans = (slice(0, 50), slice(50, 100), slice(100, 200))

    def figures(before, after):
        played = play(bench.model, before[:500] + after[:200]).only(slice(len(before[:500]), None))
        return list(map(played.gain, spans))

    rows = (
        (name, list(map(figures, bench.streams(before), bench.streams(name))))
        for before, name in zip(TUNED[3:] + TUNED[:3], TUNED, strict=True)
    )
    table("After a sudden change", ("1-50", "51-100", "101-200"), rows)


def restart(bench):
    """The gain on the 200 requests after the 500th: with no restart there, rebuilt from traces, and starting afresh."""

    def figures(answers):
        kept, rebuilt = (play(bench.model, answers[:700], recorded).gain(slice(500, None)) for recorded in (0, 500))
        return kept, rebuilt, play(bench.model, answers[500:700]).gain(slice(None))

    names = [name for name in TUNED if len(bench.streams(name)[0]) >= 700]
    table(
        "A restart", ("none", "rebuilt", "afresh"), ((name, list(map(figures, bench.streams(name)))) for name in names)
    )


def switch(bench):
    """The gain over the model once it replaces `general:1` at request 400, and if it had been there from the start."""
    spans = (slice(400, 450), slice(450, 600))

    def figures(answers):
        with outlen.follow("bundled/general:1", interval=None) as follower:
            switched = play(follower, answers[:600], changes={400: bench.model})
        return *map(switched.gain, spans), *map(play(bench.model, answers[:600]).gain, spans)

    names = [name for name in TUNED if len(bench.streams(name)[0]) >= 600]
    rows = ((name, list(map(figures, bench.streams(name)))) for name in names)
    table("A change of model, and none", ("1-50", "51-200", "none: 1-50", "51-200"), rows)


def hostile(bench):
    """The gain for everyone else, from 100 requests after a client with a third of the traffic begins to mislead.

    It is taken within runs of 50 requests, since a queue never holds requests that came far apart.
    """

    def figures(answers, client):
        rng, middle = random.Random(0), np.median([one.tokens for one in answers])
        lies = (lambda _: 30_000, lambda _: rng.choice((1, 30_000)), lambda tokens: middle**2 / max(tokens, 1))
        honest = np.array([at < 200 or at % 3 > 0 for at in range(len(answers))])
        for lie in lies:
            sent = [
                one if is_honest else replace(one, tokens=lie(one.tokens), client=client)
                for one, is_honest in zip(answers, honest, strict=True)
            ]
            yield play(bench.model, sent).only(honest).gain(slice(265, None), run=50)

    names = [name for name in TUNED if len(bench.streams(name)[0]) >= 600]
    for title, client in (("A hostile client that is named", "hostile"), ("A hostile client that is not", None)):
        rows = ((name, [list(figures(answers, client)) for answers in bench.streams(name)]) for name in names)
        table(title, ("endless", "random", "inverted"), rows)


PARTS = {part.__name__: part for part in (tuned, held_out, mixed, level, sudden, restart, switch, hostile)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--model", default="bundled/general")
    parser.add_argument("--shuffles", type=int, default=8)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    bench = Bench(args.data, outlen.load(args.model), args.shuffles)
    print(bench.model.found.describe())
    for name in args.parts or PARTS:
        PARTS[name](bench)


if __name__ == "__main__":
    main()
