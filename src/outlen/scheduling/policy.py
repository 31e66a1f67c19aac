"""The queue policy, shared by `simulate` and `serve`: shortest expected time first, within a bound.

Requests are ordered by priority, then people's before jobs', then by
`expected seconds - ageing * seconds waited`. One rule stands above that order: work that arrives later may delay a
request by at most `max_overtake_s` plus the wait that arrival order would have given it. The allowance grows with the
queue because that is when sorting gains most; a fixed time limit would turn every long queue back to arrival order.

Clients that wait for each answer before they send again need two more rules, as a bound on each request misses what
adds up over many. People who are answered sooner ask more, which leaves jobs less of the backend: see `JobsAccount`.
And the more such people there are, the less sorting can do but lengthen the longest waits: see `Turns.late_s`.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Generic, TypeVar

from outlen.scheduling.chains import Link, Role

DEFAULT_AGEING = 0.01
"""100 seconds of waiting make up for one of expected work. It trims the longest waits at little cost to the mean."""
DEFAULT_MAX_OVERTAKE_S = 20.0
DEFAULT_MAX_QUEUE = 512
BACKGROUND_WEIGHT = 4
"""A background call ranks as if it took this many times as long: a person waits for it, but less than for a chat."""
JOBS_LOSS = 0.07
"""The share by which jobs may be slowed. The account is an estimate, and this keeps the real loss under a tenth."""
LATE_ANSWERS = 3.5
"""Where the mean wait is short, a person may still be overtaken until they wait for this many answers."""
_TURNS_KEPT, _TURNS_NEEDED = 50, 20
USUAL_PAUSE_S, LONGEST_PAUSE_S = 120.0, 600.0  # from an answer to the next question; after longer, a person had left
LOW_PATIENCE = 5
"""A request of low priority lets the other priorities overtake it for this many times as long."""


class Priority(IntEnum):
    """How much a request matters. A lower value goes first."""

    high = 0
    normal = 1
    low = 2


@dataclass(frozen=True)
class Policy:
    """The queue's settings. Without `reorder`, it keeps arrival order."""

    ageing: float = DEFAULT_AGEING
    max_overtake_s: float = DEFAULT_MAX_OVERTAKE_S  # infinity lifts the bound
    reorder: bool = True

    def __post_init__(self) -> None:
        if not (0 <= self.ageing < math.inf and self.max_overtake_s >= 0):
            raise ValueError(f"ageing must be finite, and neither it nor max_overtake_s negative: {self}")

    @property
    def together_s(self) -> float:
        """Requests that arrive this close to each other sort freely."""
        return min(self.max_overtake_s / DEFAULT_MAX_OVERTAKE_S, 1.0)


SERVE_DEFAULTS = Policy()
ARRIVAL_ORDER = Policy(reorder=False)


@dataclass(eq=False, slots=True)
class Entry:
    """A request, as far as its place in the queue goes. Times are seconds on any steady clock."""

    arrived: float
    link: Link = field(default_factory=Link)
    priority: Priority = Priority.normal
    cost_s: float = 0.0  # how long it is expected to hold a slot; set by `Queue.price`

    rank: float = field(default=0.0, init=False)  # lower goes first
    allowance_s: float = field(default=0.0, init=False)  # for being overtaken, as of `counted`
    counted: float = field(default=0.0, init=False)  # once it runs, when it started
    credit_share: float = field(default=0.0, init=False)  # see `JobsAccount.share`

    @property
    def tier(self) -> int:
        """Lower goes first: by priority, and within one, people before jobs."""
        return 2 * self.priority + (self.link.role is Role.job)


@dataclass
class Turns:
    """Means over the latest questions that people asked after reading an answer."""

    count: int = 0
    pause_s: float = USUAL_PAUSE_S
    wait_s: float = 0.0
    cost_s: float = 0.0

    def add(self, starting: Entry, now: float) -> None:
        self.count += 1
        weight = 1 / min(self.count + 1, _TURNS_KEPT)
        self.pause_s += weight * (min(starting.link.pause_s, LONGEST_PAUSE_S) - self.pause_s)
        self.wait_s += weight * (now - starting.arrived - self.wait_s)
        self.cost_s += weight * (starting.cost_s - self.cost_s)

    def late_s(self, slots: int) -> float:
        """The wait that nobody is overtaken into.

        People who each wait for their answer make a queue whose mean wait hardly depends on the order. So the mean is
        a fixed point to measure from, whereas a percentile would rise with the very waits that it is meant to limit.
        """
        return max(self.wait_s, LATE_ANSWERS * self.cost_s / slots) if self.count >= _TURNS_NEEDED else math.inf


class JobsAccount:
    """How many more seconds of the backend people may take from chained jobs, beyond what arrival order gives them.

    To let a person pass costs a chain nothing in itself, since its next link would have waited for that person anyway.
    The cost is that the person asks again sooner. One who asks every 200 s, and is spared 20 s of that, brings a tenth
    more work. So that share of their answer's time is taken from the account, and jobs pay in `JOBS_LOSS` of their own.
    """

    def __init__(self, opening_s: float) -> None:
        self.credit_s, self._most_s = opening_s, 5 * opening_s  # what quiet minutes save, busy ones may spend

    def share(self, starting: Entry, waiting: Iterable[Entry], now: float, pause_s: float) -> float:
        """The credit for each second that a request will run. It is negative for a person who passes chains."""
        if starting.link.role is Role.job:
            return JOBS_LOSS
        chains = [each.arrived for each in waiting if each.link.chained and each.priority is starting.priority]
        if not chains or chains[0] >= starting.arrived:
            return 0.0
        whole_wait_s = now - chains[0]  # of one who passes none of them
        spared_s = whole_wait_s * bisect_left(chains, starting.arrived) / len(chains)
        if starting.link.completion:  # had it waited, it would have been cancelled, so all of it is further work
            pause_s = 0.0
        return -spared_s / (pause_s + whole_wait_s)

    def settle(self, ended: Entry, now: float) -> None:
        """Book a request's real time. Debt is limited too, lest one stalled answer hold people back for hours."""
        credit_s = self.credit_s + ended.credit_share * (now - ended.counted)
        self.credit_s = min(max(credit_s, -self._most_s), self._most_s)


E = TypeVar("E", bound=Entry)
_ARRIVED, _ORDER = attrgetter("arrived"), attrgetter("tier", "rank")


class Queue(Generic[E]):
    """The waiting and running requests. Not thread-safe.

    Each is added, started and ended, and perhaps put back and started again.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.waiting: list[E] = []  # oldest first
        self._running: list[E] = []  # likewise
        self._account = JobsAccount(policy.max_overtake_s)
        self._turns = Turns()
        self._together_s = policy.together_s

    def add(self, entry: E) -> None:
        """Queue a new request."""
        entry.allowance_s, entry.counted = self.policy.max_overtake_s, entry.arrived
        self.price(entry, entry.cost_s)
        self.put_back(entry)

    def put_back(self, entry: E) -> None:
        """Return a request to its place among those that wait."""
        insort(self.waiting, entry, key=_ARRIVED)

    def price(self, entry: E, cost_s: float, harm_s: float = 0.0) -> None:
        """Set a request's cost, and so its rank. `harm_s` is the further work that starting it now makes for others."""
        weight = BACKGROUND_WEIGHT if entry.link.role is Role.background else 1
        entry.cost_s, entry.rank = cost_s, weight * cost_s + harm_s + self.policy.ageing * entry.arrived

    def choose(self, offered: Sequence[E], slots: int) -> E:
        """Which of the waiting requests that could take a free slot, oldest first, should have it."""
        if len(offered) == 1 or not self.policy.reorder:
            return offered[0]
        best = min(offered, key=_ORDER)
        while best is not offered[0] and (due := self._due_before(best, offered, slots)):
            best = min(due, key=_ORDER)
        return best

    def _due_before(self, best: E, offered: Sequence[E], slots: int) -> list[E]:
        """The older requests that `best` may not pass."""
        due, ahead_s = [], 0.0
        tier, before = best.tier, best.arrived - self._together_s
        in_turn, overdrawn = best.link.waits_its_turn, self._account.credit_s < 0
        late_s = self._turns.late_s(slots) + max(self.policy.max_overtake_s - DEFAULT_MAX_OVERTAKE_S, 0)
        for older in offered:
            if older is best:
                break
            left_s = older.allowance_s * slots + ahead_s  # arrival order would also make it wait for those ahead
            older_tier = older.tier
            if left_s < 0 or older_tier < tier:
                holds = True
            elif older_tier > tier:
                # Any allowance will do here, or a person's long question could never pass a batch's short ones.
                holds = overdrawn and older.link.chained and older.priority is best.priority
            elif in_turn or older.link.chained:
                # Each chain sends again at once, so sorting them would only speed one up at another's expense.
                holds = True
            else:
                wait_s = older.counted - older.arrived + (ahead_s + best.cost_s) / slots
                late = wait_s > late_s and older.link.role is not Role.job
                holds = (late or left_s < best.cost_s) and older.arrived < before
            if holds:
                due.append(older)
            ahead_s += older.cost_s
        return due

    def start(self, entry: E, now: float) -> None:
        """Move a request from waiting to running."""
        self.waiting.remove(entry)
        insort(self._running, entry, key=_ARRIVED)
        if not self.policy.reorder:
            return
        entry.counted = now
        entry.credit_share = self._account.share(entry, self.waiting, now, self._turns.pause_s)
        if entry.link.follows is not None and entry.link.role is Role.person and not entry.link.number:
            self._turns.add(entry, now)

    def end(self, ended: E, now: float, rivals: Iterable[E], slots: int) -> None:
        """Put the time that `rivals` have waited for this slot down to the request that held it.

        While older requests would fill every slot, it is a wait that arrival order would have given too. Otherwise it
        is being overtaken. These are real seconds, so wrong predictions do not loosen the bound.
        """
        self._running.remove(ended)
        if not self.policy.reorder:
            return
        if ended.credit_share:
            self._account.settle(ended, now)
        arrived, together = ended.arrived, ended.arrived - self._together_s
        patience = 1 if ended.priority is Priority.low else LOW_PATIENCE
        for ahead, rival in enumerate(rivals, 1):
            behind = rival.arrived >= arrived  # in arrival order, the one that ended comes first
            if behind and (ahead >= slots or ahead + bisect_right(self._running, rival.arrived, key=_ARRIVED) >= slots):
                rival.allowance_s += now - rival.counted
            elif behind or rival.arrived < together:
                rival.allowance_s -= (now - rival.counted) / (patience if rival.priority is Priority.low else 1)
            rival.counted = now
