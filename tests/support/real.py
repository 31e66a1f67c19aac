"""Finding the real servers and toolchains that `.ci/run` provides."""

import os
import shutil
import socket

import pytest


def missing(what):
    """Skip visibly on a user's machine. CI installs everything, so there it is a failure."""
    if os.environ.get("OUTLEN_TEST_REQUIRE_REAL"):
        pytest.fail(f"{what}, which CI must provide")
    pytest.skip(f"{what}; .ci/run sets it up")


def setting(name):
    return os.environ.get(name) or missing(f"${name} is not set")


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
