"""Every bundled general model from version 3 on passes training/sense.py."""

import runpy

import pytest

import outlen
from support.features import ROOT

claims = runpy.run_path(str(ROOT / "training" / "sense.py"))["claims"]


@pytest.mark.parametrize("version", range(3, outlen.load().version + 1))
def test_general_makes_plain_sense(version):
    assert [claim for claim in claims(outlen.load(f"bundled/general:{version}")) if not claim.holds] == []


def test_each_kind_of_check_can_fail():
    failed = " ".join(claim.says for claim in claims(outlen.load("bundled/general:2")) if not claim.holds)
    for kind in (
        "never gives fewer",
        "not the answer's size",
        "idle tools",
        "short:",
        "not long with thinking",
        "effort",
        "however it is typed",
    ):
        assert kind in failed
