"""A refresh in a child process, which cannot harm the server: `run_child` starts it, and it runs `main`.

The child reads its options as one line of JSON, deletes old traces and refreshes. It prints lines of JSON: strings for
the server's log, and last the attempt.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from outlen.common.display import plural
from outlen.common.home import domain_dir
from outlen.errors import OutlenError
from outlen.learning.attempts import RefreshAttempt
from outlen.learning.refresh import RefreshOptions, refresh
from outlen.traces.prune import prune
from outlen.traces.record import Trace

RETAIN_DAYS = 30
MAX_BYTES = 1 << 30
SCRATCH_PREFIX = "outlen-learn-"
CHILD = (sys.executable, "-P", "-m", "outlen.learning.background")
TIMEOUT_S = 3600.0
_POLL_S = 0.1


def run_child(options: RefreshOptions, stopping: threading.Event, note: Callable[[str], None]) -> RefreshAttempt:
    """Refresh in a child process, until it ends or `stopping` is set. `note` gets its lines for the log."""
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as scratch:
            output, ending = _supervise(msgspec.json.encode(options) + b"\n", scratch, stopping)
    except OSError as error:
        return _failed(options, f"could not start ({error})")
    for line in output.splitlines():
        with suppress(msgspec.DecodeError):
            printed: str | RefreshAttempt = msgspec.json.decode(line, type=str | RefreshAttempt)
            if isinstance(printed, RefreshAttempt):
                return printed
            note(printed)
    return _failed(options, ending)


def _failed(options: RefreshOptions, ending: str) -> RefreshAttempt:
    advice = f"To see why, run: outlen refresh --domain {options.domain}"
    return RefreshAttempt(options.domain, "failed", f"Training {ending}. {advice}")


def _supervise(line: bytes, scratch: str, stopping: threading.Event) -> tuple[bytes, str]:
    """Run the child on one thread at the lowest priority. Returns what it printed, and how it ended."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    with (
        tempfile.TemporaryFile(dir=scratch) as output,
        subprocess.Popen(
            CHILD,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | one_thread | {"TMPDIR": scratch},
            # Out of Ctrl-C's reach, but in our session: Linux shares the CPU by session first, then by priority.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        ) as child,
    ):
        deadline = time.monotonic() + TIMEOUT_S
        try:
            with suppress(OSError):  # it has ended already
                if sys.platform != "win32":
                    os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + 19)
                assert child.stdin is not None
                child.stdin.write(line)
            while (code := child.poll()) is None:
                if stopping.wait(_POLL_S) or time.monotonic() > deadline:
                    break
        finally:
            child.kill()
        output.seek(0)
        if code is None:
            return output.read(), f"was stopped after {TIMEOUT_S / 60:g} minutes"
        if code < 0:
            return output.read(), f"was ended by signal {-code}"
        return output.read(), f"ended with status {code}"


def learn_file(domain: str) -> Path:
    """Where `--learn` records unless it is told a file or an age. Only this file is pruned without being asked."""
    return domain_dir(domain) / "learn.jsonl"


def trim(file: Path) -> str | None:
    """Delete recorded traces that are past the age and, of a file that is past the size, the older half.

    Returns a line for the log, if there is something to tell.
    """
    try:
        pruned = prune([file], _kept_age_s(file), live_only=True)
    except (OutlenError, OSError) as error:
        return f"Warning: Could not delete old traces: {error}"
    if not pruned.removed:
        return None
    return f"Deleted {plural(pruned.removed, 'old trace')} from {file}. To keep them longer, give --retain AGE."


def _kept_age_s(file: Path) -> float:
    """The age up to which traces stay: the usual one, or less if that would keep over half of `MAX_BYTES`."""
    age_s = RETAIN_DAYS * 86400.0
    if file.exists() and (size := file.stat().st_size) > MAX_BYTES:
        with file.open("rb") as lines:
            lines.seek(size - MAX_BYTES // 2)
            for line in lines:  # the first is cut
                with suppress(msgspec.DecodeError, UnicodeError):
                    if arrival := msgspec.json.decode(line, type=Trace).timestamp:
                        age_s = min(age_s, time.time() - arrival)
                        break
    return age_s


def _attempt(options: RefreshOptions) -> RefreshAttempt:
    """Refresh, and report any error as a failed attempt."""
    try:
        return refresh(options)
    except (OutlenError, OSError) as error:
        return RefreshAttempt(options.domain, "failed", str(error))
    except Exception as error:  # its message could quote a prompt
        return _failed(options, f"failed ({type(error).__name__})")


def _end_with_parent() -> None:
    """Exit once the server has gone, even if it was killed: it holds our input open. Every write survives an exit."""
    while os.read(0, 1):
        pass
    if (scratch := Path(tempfile.gettempdir())).name.startswith(SCRATCH_PREFIX):
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    """Be the child process."""
    options = msgspec.json.decode(sys.stdin.buffer.readline(), type=RefreshOptions)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError):  # short of memory, Linux should end this rather than the server or the LLM
        Path("/proc/self/oom_score_adj").write_text("1000")
    with open(os.dup(1), "wb", buffering=0) as result:
        os.dup2(2, 1)  # what a library prints is not the result
        if options.trim and (line := trim(learn_file(options.domain))):
            result.write(msgspec.json.encode(line) + b"\n")
        result.write(msgspec.json.encode(_attempt(options)))
    os._exit(0)  # unloading the libraries would take a second


if __name__ == "__main__":
    main()
