"""The outside programs that tests drive."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def unavailable(reason):
    """The test skips, or fails when CI=true."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    """Its path. Without it the test is `unavailable`."""
    found = shutil.which(name, path=REPOSITORY / ".tools" / "bin") or shutil.which(name)
    if found is None:
        unavailable(f"{name} is not installed: run scripts/setup-test-tools")
    return found
