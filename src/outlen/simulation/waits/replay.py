"""What the same requests would have waited in another order.

A request that followed another's answer does so in the replay too, after the same pause. So a job's next step comes
when its last one ends, and a person asks again once they have read the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlen.evaluation.metrics import Flags, Floats, Ints
from outlen.scheduling.chains import CONVERSATION_LINK_S, JOB_FROM_LINK, LINK_S, Link, Role
from outlen.scheduling.policy import ARRIVAL_ORDER, LONGEST_PAUSE_S, SERVE_DEFAULTS, USUAL_PAUSE_S
from outlen.simulation.queue.queueing import Timeline, priority_named, role_named, run_queue
from outlen.simulation.waits.backend import LoadTimes, SlotPool
from outlen.simulation.waits.records import NOISE_S, Visits, members, numbered, unfinished

_JITTER = 0.1  # the share by which a client's pause before its next request might as well have differed
_JOB_JITTER = 5  # and the mean latencies by which a job might have begun earlier or later, and met another crowd


@dataclass(frozen=True)
class Replay:
    """Requests as they were measured, ready to be run again in another order."""

    visits: Visits
    queued: Floats  # the seconds that each really spent in queues
    expected: Floats  # see `expected_seconds`
    follows: Ints  # see `followed_rows`
    jobs: Ints  # see `find_jobs`
    pools: Sequence[SlotPool]
    loads: LoadTimes | None

    def measured(self) -> Timeline:
        """What happened. Loading a request's LLM is part of its wait."""
        arrived, loading = self.visits["arrived"], self.loads.seen if self.loads else 0
        return Timeline(arrived, self.queued + loading, arrived + self.visits["latency"])

    def run(self, ranks: Floats | None, *, seed: int = 0, priorities: bool = True) -> Timeline:
        """Replay in arrival order, or with the seconds that each request `ranks` by, under `serve`'s defaults.

        A `seed` other than 0 varies the clients' pauses and the jobs' starts, to show how much of the result is chance.
        """
        visits, pools = self.visits, self.pools
        service = visits["latency"] - self.queued
        loading: Floats = np.zeros(len(visits))
        if self.loads:
            loading = self.loads.in_order if ranks is None else self.loads.seen
            service = service - self.loads.seen + loading
            pools = [replace(pools[0], slots=np.ones_like(pools[0].slots))]  # further loads can make a new queue
        # A request that was cut short would have gone on, had its turn come sooner.
        cut_short = unfinished(visits) | (visits["status"] == "cancelled")
        work = np.where(cut_short, np.fmax(service, self.expected), service)
        service = np.where(unfinished(visits), service, work)
        (stretch, shift), patience = self._chance(seed), self._patience()
        arrived, wait = visits["arrived"].copy(), self.queued.copy()
        for pool in pools:
            for slots in np.unique(pool.slots[pool.slots > 0]).tolist():
                rows = pool.rows[pool.slots == slots]
                # An outage holds up any order alike, so the replay runs on a clock that stands still during one.
                moments = visits["arrived"][rows] + [np.zeros(len(rows)), self.queued[rows], visits["latency"][rows]]
                stalled = np.interp(moments, pool.moments, pool.stalled)
                came, _, went = moments - stalled
                before = _positions(self.follows[rows], rows)
                after = np.where(before < 0, came + shift[rows], np.maximum(came - went[before], 0) * stretch[rows])
                arrivals, waits, _ = run_queue(
                    after,
                    work[rows],
                    (work if ranks is None else ranks)[rows],
                    slots,
                    ARRIVAL_ORDER if ranks is None else SERVE_DEFAULTS,
                    links=None if ranks is None else _links(visits[["served_as", "completion"]][rows], before, after),
                    priorities=list(map(priority_named, visits["priority"][rows])) if priorities else None,
                    follows=before,
                    patience=patience[rows],
                )
                arrived[rows] += arrivals - came
                wait[rows] = waits + stalled[1] - stalled[0]
        wait = np.minimum(wait, patience)
        if unfinished(visits).any():  # the measured waits are cut short at this moment, so these must be too
            wait = np.minimum(wait, (visits["arrived"] + visits["latency"]).max() - visits["arrived"])
        return Timeline(arrived, wait + loading, arrived + np.minimum(wait + service, patience))

    def _chance(self, seed: int) -> tuple[Floats, Floats]:
        """For each request, a factor on the pause before it, and the seconds by which its job begins later."""
        rng, count = np.random.default_rng(seed), len(self.visits)
        if not seed:
            return np.ones(count), np.zeros(count)
        shifts = rng.normal(0, _JOB_JITTER * self.visits["latency"].mean(), count)
        return rng.lognormal(0, _JITTER, count), np.where(self.jobs >= 0, shifts[self.jobs], 0)

    def _patience(self) -> Floats:
        """The seconds after which each client hangs up: when it did, or when an editor wants its next completion."""
        visits = self.visits
        patience = np.where(visits["status"] == "cancelled", visits["latency"], np.inf)
        completions = np.flatnonzero(visits["completion"])
        for own in members(numbered(visits["client"][completions])[0]):
            rows = completions[own]
            until_next = np.maximum(np.diff(visits["arrived"][rows]), visits["latency"][rows[:-1]])
            patience[rows[:-1]] = np.minimum(patience[rows[:-1]], until_next)
        return patience


def _links(visits: Visits, follows: Ints, after: Floats) -> list[Link]:
    """The links that `serve` would give requests that come `after` the rows that they follow."""
    links = []
    for (served_as, completion), before, pause_s in zip(visits.tolist(), follows.tolist(), after.tolist(), strict=True):
        links.append(link := Link(role=role_named(served_as), completion=completion))
        if before >= 0:
            link.follows, link.pause_s = "an earlier row", pause_s
            if link.role is Role.person and pause_s <= CONVERSATION_LINK_S:
                link.number = 1
    return links


def followed_rows(visits: Visits) -> Ints:
    """For each request, the earlier row whose answer it waited for, or -1."""
    rows = _positions(visits["follows"], visits["id"])
    return np.where((visits["follows"] != 0) & (rows < np.arange(len(visits))), rows, -1)


def _positions(wanted: Ints, among: Ints) -> Ints:
    """Where each wanted value is among the others, or -1."""
    order = np.argsort(among, kind="stable")
    found = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def find_jobs(visits: Visits, follows: Ints) -> Ints:
    """The number of each request's job, or -1. A job is a chain, or the chains that one client began together."""
    served = visits["served_as"] == "job"
    in_job = served.copy()
    for _ in range(JOB_FROM_LINK):  # the requests that were served before their chain was seen to be a job
        in_job[follows[in_job & (follows >= 0)]] = True
    # Where a job's request is followed by a person's, somebody has read the result and set another task.
    continues = (follows >= 0) & in_job[follows] & (served | ~served[follows])
    jobs, count = np.full(len(visits), -1), 0
    begun: dict[str, tuple[float, int]] = {}  # when each client last began a chain, and in which job
    for row in np.flatnonzero(in_job).tolist():
        if continues[row]:
            jobs[row] = jobs[follows[row]]
            continue
        client, arrived = visits["client"][row], visits["arrived"][row]
        if client in begun and arrived - begun[client][0] <= LINK_S:
            jobs[row] = begun[client][1]
        else:
            jobs[row], count = count, count + 1
        begun[client] = arrived, jobs[row]
    return jobs


def job_spans(timeline: Timeline, jobs: Ints) -> tuple[Floats, Floats]:
    """When each job's first request arrives, and when its last answer ends."""
    rows, count = jobs >= 0, jobs.max() + 1
    first, last = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(first, jobs[rows], timeline.arrived[rows])
    np.maximum.at(last, jobs[rows], timeline.ended[rows])
    return first, last


def unseen_loss(replay: Replay, people: Flags, spared_s: float) -> float:
    """The share by which jobs take longer if people, who are each spared so many seconds, ask that much more often.

    A replay cannot show this, since it has only the requests that were really sent.
    """
    measured, jobs = replay.measured(), replay.jobs
    turns = people & (replay.follows >= 0)
    pauses = measured.arrived[turns] - measured.ended[replay.follows[turns]]
    pause_s = np.minimum(pauses, LONGEST_PAUSE_S).mean() if turns.any() else USUAL_PAUSE_S
    first, last = (np.searchsorted(np.sort(moments), measured.arrived) for moments in job_spans(measured, jobs))
    beside_jobs_s, own_s = measured.service[(jobs < 0) & (first > last)].sum(), measured.service[jobs >= 0].sum()
    more_often = spared_s / max(pause_s + replay.visits["latency"][people].mean(), NOISE_S)
    return float(more_often * beside_jobs_s / max(own_s, NOISE_S))


def gave_up(visits: Visits, wait: Floats) -> Flags:
    """Those whose client left before their turn came."""
    return np.asarray((visits["status"] == "cancelled") & (visits["latency"] - wait < NOISE_S) & (wait > NOISE_S))


def expected_seconds(visits: Visits, wait: Floats) -> Floats:
    """What `serve` ranked each request by, or else its prompt's time and its predicted tokens at its LLM's speed."""
    service = visits["latency"] - wait
    llms, _ = numbered(visits["llm"])
    prefill = np.clip(np.nan_to_num(visits["prefill"]), 0, service)
    timed = (visits["status"] == "ok") & (visits["tokens"] > 0)
    seconds = np.bincount(llms, np.where(timed, service - prefill, 0))
    tokens = np.bincount(llms, np.where(timed, visits["tokens"], 0))
    per_token = np.where(tokens > 0, seconds / np.maximum(tokens, 1), seconds.sum() / max(tokens.sum(), 1))
    known = visits["predicted"][~np.isnan(visits["predicted"])]
    predicted = np.nan_to_num(visits["predicted"], nan=float(np.median(known)) if len(known) else 0.0)
    return np.where(np.isnan(visits["expected"]), prefill + predicted * per_token[llms], visits["expected"])
