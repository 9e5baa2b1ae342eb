"""The outside programs that tests drive."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def program(name):
    """Its path. Without it the test skips, or fails when CI=true."""
    found = shutil.which(name, path=REPOSITORY / ".tools" / "bin") or shutil.which(name)
    if found is None:
        reason = f"{name} is not installed: run scripts/setup-test-tools"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return found
