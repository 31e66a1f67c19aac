"""The results of `bench load` and `bench sweep`. Their fields are the keys of the JSON."""

from msgspec import Struct

from outlen.bench.load import Record


class Distribution(Struct, frozen=True):
    """None is a figure that depends on a request which never got there."""

    mean: float | None
    p50: float | None
    p95: float | None
    p99: float | None
    max: float | None


class Summary(Struct, frozen=True):
    requests: int
    ok: int
    error: int
    timeout: int
    cancelled: int
    latency_s: Distribution
    ttft_s: Distribution
    output_tokens: Distribution


class PhaseResult(Struct, frozen=True):
    duration_s: float
    tokens_per_s: float | None
    cached_prompt_tokens: int | None
    classes: dict[str, Summary]  # with "all"
    requests: list[Record]


class Versions(Struct, frozen=True):
    server: str | None
    outlen: str
    python: str


class Machine(Struct, frozen=True):
    cpu: str
    cores: int | None
    memory_gib: float | None
    system: str


class Hardware(Struct, frozen=True):
    client: Machine
    server: str | None  # in the user's words
    loopback: bool


class Setup(Struct, frozen=True):
    time: str
    backend: str
    server: str
    model: str
    route: str
    versions: Versions
    hardware: Hardware


class Inputs(Struct, frozen=True):
    distinct_prompts: int
    input_chars: Distribution
    input_tokens: Distribution


class Workload(Setup, frozen=True):
    distinct_prompts: int
    input_chars: Distribution
    input_tokens: Distribution
    max_tokens: int
    timeout_s: float
    arrivals: str
    seed: int
    prompts_could_be_cached: bool


class LoadWorkload(Workload, frozen=True):
    requests: int
    rate_per_s: float | None
    thresholds: tuple[int, ...]


class SweepWorkload(Workload, frozen=True):
    seconds: float


class LoadResult(Struct, frozen=True, kw_only=True):
    format_version: int = 1
    interrupted: bool
    workload: LoadWorkload
    phases: dict[str, PhaseResult]
    warnings: list[str]

    def title(self, phase: str) -> str:
        if phase == "serial":
            return "One at a time"
        rate = self.workload.rate_per_s
        return "In one burst" if rate is None else f"Poisson, {rate:.3g} a second"
