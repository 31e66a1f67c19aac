"""How many requests a backend runs at once, when it does not tell. Ollama, for one, does not."""

import math

MOST = 256  # what vLLM runs at once by default
_REVIEW_AFTER = 20
_LONGEST_PAUSE = 3600


class SlotCount:
    """Starts at one, and grows by trial: now and then a request is sent though every known slot is taken.

    If it runs beside the others, there are more slots. If not, it waits in the backend, which costs little, as it was
    next in line anyway. Trials come ever more rarely while they fail, and multiply the count while they succeed.
    """

    def __init__(self, pause_s: float) -> None:
        self.count = 1
        self._pause_s = pause_s  # before the first trial, so that requests that arrive together are sorted first
        self._failures = 0
        self._trial_at = math.inf
        self._seen: list[int] = []

    def may_try(self, running: int, now: float) -> bool:
        """Ask only when every known slot is taken and a request is waiting."""
        if self._trial_at == math.inf:
            self._trial_at = now + self._pause_s
        reach = 4 if self.count > 1 and not self._failures else 2
        return now >= self._trial_at and running < min(reach * self.count, MOST)

    def next_trial(self, now: float) -> float:
        return self._trial_at if self._trial_at > now else math.inf

    def pause(self, now: float) -> None:
        """A slot came free before a trial was seen to begin."""
        if now >= self._trial_at:
            self._failures = min(self._failures + 1, 20)
            # The more slots there are, the less a trial costs, and the more often it proves nothing.
            growth = 4 if self.count == 1 else 2
            self._trial_at = now + self._pause_s * min(growth**self._failures, _LONGEST_PAUSE) / self.count

    def learn(self, sent_as: int, ran_as: int, now: float) -> None:
        """A request was sent to be the `sent_as`-th at once, and was seen to run as at least the `ran_as`-th."""
        if ran_as > self.count:
            self.count, self._failures, self._trial_at, self._seen = ran_as, 0, now, []
        elif sent_as >= self.count > 1:
            # The backend may have been restarted with fewer slots, or a trial misread.
            self._seen.append(ran_as)
            if len(self._seen) == _REVIEW_AFTER:
                if max(self._seen) <= self.count / 2:
                    self.count, self._failures, self._trial_at = max(self._seen), 0, now
                self._seen = []
