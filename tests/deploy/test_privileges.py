"""A test that needs more rights than its user has says so, and never passes CI by skipping."""

import os

import pytest

from tests.support.own_network import as_root, require_namespaces


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_missing_rights_skip_with_a_reason_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    either = pytest.skip.Exception, pytest.fail.Exception
    with pytest.raises(either, match="only root") as without_root:
        as_root(lambda: None)()
    with pytest.raises(either, match="network namespace: refused") as without_namespaces:
        require_namespaces("sh", "-c", "echo refused >&2; exit 1")
    assert without_root.type is without_namespaces.type is outcome
