"""What the status page says. Each section answers one question, and the most urgent come first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from outlen.common.display import Table, number, plural
from outlen.learning.adapting import AdaptingStatus
from outlen.learning.retrainer import LearningStatus
from outlen.proxy.outcomes import Outcome
from outlen.proxy.queue.snapshot import WINDOW, RequestView, Snapshot
from outlen.report.pages import Section, Tone
from outlen.simulation.waits import wording as words
from outlen.simulation.waits.observed import FEW
from outlen.simulation.waits.records import Accuracy, WaitComparison

MAX_LISTED = 8
RECENT_MINUTES = 15
MANY_FAILURES = 0.05  # as a share of the recent requests


def clock(seconds: float) -> str:
    """The time of day at so many seconds since the epoch."""
    return f"{datetime.fromtimestamp(seconds, UTC):%H:%M:%S} UTC"


def up(snapshot: Snapshot, started: float) -> Section:
    """Whether outlen and its backends are up."""
    title, since = "Is it up?", f"It started on {datetime.fromtimestamp(started, UTC):%Y-%m-%d at %H:%M} UTC."
    if not snapshot.replicas:
        return Section(title, ["outlen is up, with no backend.", f"{since} It only answers /outlen/predict."], "good")
    if snapshot.shadow:
        since += " It keeps arrival order, because of `--shadow`."
    if snapshot.status == "ok":
        backends = "is its backend" if len(snapshot.replicas) == 1 else f"are its {len(snapshot.replicas)} backends"
        return Section(title, [f"outlen is up, and so {backends}.", since], "good")
    down = [f"The backend {each.url} is down." for each in snapshot.replicas if not each.up]
    if snapshot.status == "down":
        return Section(title, ["outlen is up, but it has no backend to answer with.", *down, since], "bad")
    return Section(title, ["outlen is up, but not all of its backends are.", *down, since], "doubt")


def failing(outcomes: Sequence[Outcome], now: float, config_problem: str | None) -> Section:
    """What is wrong with the requests, and with the file that `--config` names."""
    section = _failed_requests(outcomes, now)
    if not config_problem:
        return section
    if section.tone == "bad":
        return replace(section, answer=[*section.answer, config_problem])
    return replace(
        section, answer=["The configuration is not in use as written.", config_problem, *section.answer], tone="doubt"
    )


def _failed_requests(outcomes: Sequence[Outcome], now: float) -> Section:
    """The requests that failed or were refused lately, by cause."""
    title, lately = "Is anything failing?", f"in the last {RECENT_MINUTES} minutes"
    failures = [each for each in outcomes if each.failure]
    if not failures:
        return Section(title, ["No request has failed or been refused."], "good" if outcomes else "plain")
    since = now - 60 * RECENT_MINUTES
    causes = Counter(each.failure for each in failures if each.time >= since)
    if not causes:
        earlier = f"One did {words.duration(now - failures[-1].time)} ago, when {failures[-1].failure}"
        return Section(title, [f"No request has failed or been refused {lately}.", earlier], "good")
    recent = sum(each.time >= since for each in outcomes)
    if recent == WINDOW:
        lately = "most recently"
    answer = [f"{causes.total():,} of {plural(recent, 'request')} failed or got refused {lately}."]
    answer += [f"For {count:,} of them, {cause}" for cause, count in causes.most_common(MAX_LISTED)]
    answer.append(f"The latest was at {clock(failures[-1].time)}.")
    return Section(title, answer, "bad" if causes.total() >= MANY_FAILURES * recent else "doubt")


def better_off(waits: WaitComparison | None, failures: Section) -> Section:
    """The verdict of `outlen waits` on the latest requests. It is never green while many of them fail."""
    title = "Are people better off?"
    if waits is None:
        return Section(title, ["There is nothing to judge yet.", "No request has been answered since outlen started."])
    tones: dict[str, Tone] = {"helps": "good", "harms": "bad"}
    answer, tone = words.verdict(waits), tones.get(waits.verdict, "plain")
    if failures.tone == "bad":
        answer.insert(1, "This says nothing of the requests that failed or were refused.")
        if tone == "good":
            tone = "doubt"
    return Section(title, answer, tone)


def queue(snapshot: Snapshot) -> Section:
    """Who waits and why, people first, and what the backends are busy with."""
    waiting = sorted(snapshot.waiting, key=lambda each: each.served_as == "job")
    people = sum(each.served_as != "job" for each in waiting)
    figures = [
        (f"{people:,}", "people's requests waiting"),
        (f"{len(waiting) - people:,}", "jobs' requests waiting"),
        (f"{len(snapshot.running):,}", "being answered"),
    ]
    tables = []
    if waiting:
        rows = [[_sender(each), each.reason or "", words.duration(each.held_s)] for each in waiting[:MAX_LISTED]]
        tables.append(Table(_listed("Waiting", len(waiting)), ["who", "why", "waited"], rows, labels=2))
    if snapshot.running:
        rows = [
            [_sender(each), number(each.predicted_tokens, ",.0f"), words.duration(each.running_s or 0)]
            for each in snapshot.running[:MAX_LISTED]
        ]
        title = _listed("Being answered", len(snapshot.running))
        tables.append(Table(title, ["who", "predicted tokens", "so far"], rows))
    return Section("Who is waiting, and why?", figures=figures, tables=tables)


def _listed(title: str, count: int) -> str:
    return title if count <= MAX_LISTED else f"{title} ({MAX_LISTED} of {count:,})"


def _sender(request: RequestView) -> str:
    role = "a job" if request.served_as == "job" else "a person"
    if request.kind != "chat":
        role += f"'s {words.name(request.kind).replace('_', ' ')}"
    if request.priority != "normal":
        role += f", {request.priority} priority"
    llm = f", on {words.name(request.llm)}" if request.llm else ""
    return f"{words.name(request.client)} ({role}){llm}"


def predictions(
    snapshot: Snapshot, scores: Sequence[Accuracy], adapting: AdaptingStatus | None, learning: LearningStatus | None
) -> Section:
    """The model in use, a row of scores for each model that has predicted lately, and what is being learnt."""
    text = [f"outlen predicts with `{words.name(snapshot.model)}` ({snapshot.variant})."]
    scores = [each for each in scores if each.answers >= FEW]
    if snapshot.model not in (each.predictor for each in scores):
        text[0] += f" It is scored once it has predicted {FEW} answers."
    if adapting and snapshot.replicas:
        text.append(_adapting(adapting))
    if learning:
        text.append(" ".join([f"It is learning the domain `{learning.domain}`.", *learning.sentences()]))
    rows = [
        [words.name(each.predictor), f"{each.answers:,}", number(each.tau, ".2f"), number(each.length_ratio, ".2f")]
        for each in scores
    ]
    header = ["model", "answers", "tau (0 is a coin, 1 is perfect)", "actual over predicted length"]
    tables = [Table("Each model, on the answers that it predicted", header, rows)] if rows else []
    return Section("How good are the predictions?", text=text, tables=tables)


def _adapting(status: AdaptingStatus) -> str:
    text = f"It adapts after each answer, and has learnt from {status.answers:,} so far."
    with_it, without = status.taus()
    if len(status.latest) >= FEW and with_it is not None and without is not None:
        text += f" On the last {len(status.latest):,}, tau was {with_it:.2f}, and {without:.2f} for the model alone."
    return text


def details(waits: WaitComparison) -> Section:
    """The figures behind the verdict, and its limits."""
    text = [f"{words.scope(waits)} {words.load(waits)}", *words.who_moved(waits), " ".join(words.limits(waits))]
    return Section("The waits in detail", text=text, tables=words.tables(waits, narrow=True))


def backends(snapshot: Snapshot) -> Section:
    """Each replica's state."""
    rows = [
        [
            f"{at}: {each.url.removeprefix('http://')}{_loaded(each.loaded)}",
            "up" if each.up else "down",
            f"{each.active:,}",
            f"{each.slots:,}",
        ]
        for at, each in enumerate(snapshot.replicas)
    ]
    header = ["", "state", "active", "slots per LLM"]
    return Section("The backends", tables=[Table("", header, rows)])


def _loaded(llms: Sequence[str]) -> str:
    return f", with {', '.join(map(words.name, llms[:MAX_LISTED]))} loaded" if llms else ""
