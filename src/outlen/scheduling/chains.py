"""Telling people from machines by what they do.

A person reads an answer before asking again. A program sends its next request as soon as it has the last answer, so
its requests form a chain, or it sends many at once. Neither depends on who shares a key or an address.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum

from cachetools import LRUCache

from outlen.protocols.requests.shape import Shape

LINK_S = 1.0
"""A request is a link if it comes this soon after an answer to one like it."""
CONVERSATION_LINK_S = 5.0
"""Or this soon after the last answer in its own conversation."""
JOB_FROM_LINK = 2
"""One link can be chance, or a chat that used a tool."""
JOB_FROM_AT_ONCE = 8
"""So many requests from one client within `LINK_S`, none a link and none yet answered, come from a program too."""
REMEMBERED = 4096
_BACKGROUND = frozenset({"title", "tags", "follow_up", "emoji"})  # the other kinds hold up an answer or a keystroke


class Role(IntEnum):
    """Whom a request is for."""

    person = 0
    background = 1  # a front end's call beside a person's chat, such as for its title
    job = 2


@dataclass(eq=False, slots=True)
class Link:
    """A request's place in its chain."""

    id: str = ""
    role: Role = Role.person
    follows: str | None = None  # the id of the request whose answer it waited for, however long ago
    pause_s: float = 0.0  # from the end of that answer
    number: int = 0  # of links, up to and with this one; 0 opens a chain
    completion: bool = False  # an editor's, which the next keystroke cancels
    arrived: float = 0.0
    ended: float | None = None
    keys: tuple[Hashable, Hashable, Hashable] = (None, None, None)  # of its client, its like, and its turn

    @property
    def chained(self) -> bool:
        """Whether it is a job's request that waited for the last one's answer."""
        return self.follows is not None and self.role is Role.job

    @property
    def waits_its_turn(self) -> bool:
        """Whether it must pass no person.

        A first link may yet prove to be a job's. Completions come in such numbers that they would hold up every chat.
        """
        return self.number == 1 or self.completion


class Chains:
    """Links requests as they arrive and end. It has no clock, keeps no text, and forgets what was used least lately."""

    def __init__(self) -> None:
        self._by_turn: LRUCache[Hashable, Link] = LRUCache(REMEMBERED)
        self._answered: LRUCache[Hashable, deque[Link]] = LRUCache(REMEMBERED)  # that nothing has followed yet
        self._arrived: LRUCache[Hashable, deque[Link]] = LRUCache(REMEMBERED)

    def arrive(
        self,
        id: str,
        now: float,
        client: Hashable,
        shape: Shape,
        *,
        streamed: bool = False,
        conversation: Hashable = None,
        declared: Role | None = None,
    ) -> Link:
        """Place a new request. `declared` is the operator's word for its client: a person or a job."""
        kind, answers = shape.kind or "chat", shape.earlier_answers or 0
        like = hash((client, shape.system, shape.llm, shape.max_tokens, streamed))
        link = Link(id, arrived=now, keys=(client, like, hash((client, conversation, answers))))
        if kind in _BACKGROUND:
            link.role, link.keys = Role.background, (client, None, None)
            if before := self._take_answered(client, now):
                link.follows = before.id
        elif kind == "chat":
            self._join(link, self._by_turn.get(hash((client, conversation, answers - 1))), shape)
            if declared is None and not link.number:
                self._note_volley(link)
        else:
            link.keys, link.completion = (None, None, None), kind == "completion"
        if declared is Role.job or (declared is Role.person and link.role is Role.job):
            link.role = declared
        if declared is Role.person:
            link.number = 0  # or it would wait its turn as a first link
        return link

    def end(self, link: Link, now: float, *, answered: bool = True) -> None:
        """Note that a request has ended. Only a whole answer can have a link after it."""
        link.ended = now
        client, like, turn = link.keys
        if not answered:
            return
        if turn is not None:
            self._by_turn[turn] = link
        if like is not None:
            self._answered.setdefault(like, deque(maxlen=64)).append(link)
        if client is not None and link.role is not Role.job:
            self._answered[client] = deque([link])

    def _join(self, link: Link, last_turn: Link | None, shape: Shape) -> None:
        """Put a chat request in the chain that it continues, if any, and give it its role."""
        like, now = link.keys[1], link.arrived
        if before := last_turn:
            assert before.ended is not None
            # However long a tool took, no person sent its result.
            linked = now - before.ended <= CONVERSATION_LINK_S or bool(shape.last_results)
            if before in (answered := self._answered.get(before.keys[1], deque())):
                answered.remove(before)
        else:
            before = self._take_answered(like, now)
            linked = before is not None
        if before:
            link.follows, link.pause_s = before.id, now - (before.ended or now)
            if linked:
                link.number = before.number + 1
        if link.number >= JOB_FROM_LINK:
            link.role = Role.job

    def _note_volley(self, link: Link) -> None:
        """Make a job of its client's latest requests, if they were sent at once."""
        recent = self._arrived.setdefault(link.keys[0], deque(maxlen=JOB_FROM_AT_ONCE))
        recent.append(link)
        if sum(each.ended is None and link.arrived - each.arrived <= LINK_S for each in recent) == JOB_FROM_AT_ONCE:
            for each in recent:
                each.role, each.number = Role.job, max(each.number, JOB_FROM_LINK)

    def _take_answered(self, key: Hashable, now: float) -> Link | None:
        """The latest request under this key, if it was answered just now. Each has one link after it at most."""
        answered = self._answered.get(key)
        if answered and (ended := answered[-1].ended) is not None and now - ended <= LINK_S:
            return answered.pop()
        return None
