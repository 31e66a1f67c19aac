"""What the operator chose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlen.errors import UsageError
from outlen.scheduling.policy import DEFAULT_AGEING, DEFAULT_MAX_OVERTAKE_S, DEFAULT_MAX_QUEUE, Policy


@dataclass(frozen=True)
class ServeOptions:
    """The flags of `outlen serve`, under their own names. cli/serve.py says what each means."""

    backend: Sequence[str] = ()
    listen: str = "127.0.0.1:11435"
    allow_host: Sequence[str] = ()
    trust_proxy: Sequence[str] = ()
    share_login: bool = False

    record: Path | None = None
    domain: str | None = None
    redact: bool = False
    retain: str | None = None

    model: str | None = None
    zoo: str | None = None
    variant: str | None = None
    adapt: bool = True
    learn: bool = False

    slots: int | None = None
    max_queue: int = DEFAULT_MAX_QUEUE
    max_overtake: float = DEFAULT_MAX_OVERTAKE_S
    ageing: float = DEFAULT_AGEING
    shadow: bool = False
    stall_timeout: float = 600
    priority: Sequence[str] = field(default=(), repr=False)  # these two may hold keys
    allow_high: Sequence[str] = field(default=(), repr=False)

    @property
    def policy(self) -> Policy:
        return Policy(self.ageing, self.max_overtake, reorder=not self.shadow)

    @property
    def records(self) -> bool:
        return self.record is not None or self.domain is not None

    def __post_init__(self) -> None:
        if self.learn and self.domain is None:
            raise UsageError("--learn needs a name for the traces and the model. Add --domain NAME.")
        if not self.records and (self.redact or self.retain is not None):
            raise UsageError("--redact and --retain apply to traces. Add --record FILE or --domain NAME.")
        if not self.backend and self.records:
            raise UsageError("There is no traffic to record without a backend. Add --backend URL.")
