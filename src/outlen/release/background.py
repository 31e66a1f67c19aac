"""The child process of `serve --learn`: it reads its options as one line, tidies, refreshes and prints the attempt."""

import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from outlen.common.home import domain_dir
from outlen.errors import OutlenError
from outlen.release.attempts import Attempt
from outlen.release.refresh import RefreshOptions, refresh
from outlen.traces.prune import prune
from outlen.traces.record import Trace

RETAIN_DAYS = 30
MAX_BYTES = 1 << 30
SCRATCH_PREFIX = "outlen-learn-"


def learn_file(domain: str) -> Path:
    """Where `--learn` records unless it is told a file or an age. Only this file is pruned without being asked."""
    return domain_dir(domain) / "learn.jsonl"


def trim(file: Path) -> None:
    """Delete what is past the age, and of a file that is past the size, the older half."""
    age_s = RETAIN_DAYS * 86400.0
    if file.exists() and (size := file.stat().st_size) > MAX_BYTES:
        with file.open("rb") as lines:
            lines.seek(size - MAX_BYTES // 2)
            for line in lines:  # the first is cut
                with suppress(msgspec.DecodeError, UnicodeError):
                    if arrival := msgspec.json.decode(line, type=Trace).timestamp:
                        age_s = min(age_s, time.time() - arrival)
                        break
    prune([file], age_s)


def attempt(options: RefreshOptions) -> Attempt:
    warnings = []
    try:
        trim(learn_file(options.domain))
    except (OutlenError, OSError) as error:
        warnings.append(f"Could not delete old traces: {error}")
    try:
        done = refresh(options)
    except (OutlenError, OSError) as error:
        done = Attempt(options.domain, "failed", str(error))
    except Exception as error:  # its message could quote a prompt
        advice = f"To see why, run: outlen refresh --domain {options.domain}"
        done = Attempt(options.domain, "failed", f"Training failed ({type(error).__name__}). {advice}")
    return replace(done, warnings=(*warnings, *done.warnings))


def _end_with_parent() -> None:
    """The server holds our input open, so this returns even if it was killed. Every write here survives an exit."""
    while os.read(0, 1):
        pass
    if (scratch := Path(tempfile.gettempdir())).name.startswith(SCRATCH_PREFIX):
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    options = msgspec.json.decode(sys.stdin.buffer.readline(), type=RefreshOptions)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError):  # short of memory, Linux should end this rather than the server or the LLM
        Path("/proc/self/oom_score_adj").write_text("1000")
    with open(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # what a library prints is not the result
        result.write(msgspec.json.encode(attempt(options)))
    os._exit(0)  # unloading the libraries would take a second


if __name__ == "__main__":
    main()
