"""A server's learner: rebuilding it from traces at a start, and scoring it beside the model alone."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outlen.evaluation.metrics import kendall_tau, tau_or_none
from outlen.model.adapting.learner import Learner
from outlen.model.adapting.ridge import MAX_EXAMPLES
from outlen.model.model import Model
from outlen.traces.record import NOT_STORED, Trace
from outlen.traces.store import traces_in

_TAIL_BYTES = 32 * 2**20


class Scored(NamedTuple):
    """An answer, beside the two predictions that were made for it."""

    served: float
    own: float  # the model's
    tokens: int
    cut_off: bool
    llm: str  # its `llm_key`
    model: str  # the ref of the one that predicted it


def predicted_by(model: Model, answers: deque[Scored]) -> list[Scored]:
    """The answers that this model predicted. Any thread may call it while answers are being added."""
    return [one for one in answers.copy() if one.model == model.found.ref]


@dataclass(frozen=True)
class AdaptingStatus:
    """What the status page shows of the learner."""

    answers: int  # learnt from, with those of the traces that it was rebuilt from
    latest: Sequence[Scored]

    def taus(self) -> tuple[float | None, float | None]:
        """Tau over the latest answers, with the learner and without. A model whose predictions are all capped has 0."""
        if not self.latest:
            return None, None
        served, own, tokens, cut_off, *_ = zip(*self.latest, strict=True)
        return tau_or_none(served, tokens, cut_off), kendall_tau(own, tokens, cut_off)


def rebuild(learner: Learner, file: Path, domain: str | None) -> None:
    """Teach a learner the newest traces of a server's file, in the order of their answers. Raises OSError."""
    for trace in _newest(file):
        is_ours = not domain or not trace.domain or trace.domain.casefold() == domain.casefold()
        if is_ours and trace.usable and trace.prompt != NOT_STORED:
            learner.learn(trace, trace.output_tokens, trace.censored, client=trace.client)


def _newest(file: Path) -> Iterator[Trace]:
    """The last traces of a file of any size. A damaged line is passed over, as is the one that the tail begins in."""
    with file.open("rb") as lines:
        lines.seek(max(file.stat().st_size - _TAIL_BYTES, 0))
        last = deque(lines, MAX_EXAMPLES)
    return traces_in(last)
