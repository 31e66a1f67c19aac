"""`outlen ...` in a process that is forked with its imports done, which are nine tenths of a start."""

import multiprocessing
import os
import signal
import sys

import pytest

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["pytest", "outlen.cli", "outlen.proxy.server", "filelock", "pydantic.type_adapter"])


class Forked:
    """Behaves like `subprocess.Popen`, with the output going to two files."""

    def __init__(self, args, stdout, stderr, constants):
        self._process = _FORKING.Process(
            target=_run, args=(args, dict(os.environ), stdout.name, stderr.name, constants)
        )
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(args, environment, stdout, stderr, constants):
    from outlen.cli import main

    for name, value in constants.items():
        pytest.MonkeyPatch().setattr(f"outlen.{name}", value)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for stream, path in ((sys.stdout, stdout), (sys.stderr, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    main(args)
