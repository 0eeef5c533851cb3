"""The manual's systemd unit, which users copy."""

import re
from configparser import ConfigParser

from tests.support.pipeline import ROOT


def test_a_rank_that_the_kernel_kills_does_not_stop_the_service():
    unit = ConfigParser()
    manual = (ROOT / "docs/operations.md").read_text()
    unit.read_string(re.search(r"^\[Unit\].*?(?=```)", manual, re.DOTALL | re.MULTILINE)[0])

    assert (unit["Service"]["OOMPolicy"], unit["Service"]["KillMode"]) == ("continue", "mixed")
