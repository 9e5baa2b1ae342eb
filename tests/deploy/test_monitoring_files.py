"""The alerts and dashboards as files. tests/observe puts their queries to a real Prometheus."""

import re
import subprocess
import sys

import pytest
import yaml

from tests.support.programs import REPOSITORY, program

RULES = REPOSITORY / "deploy/alerts/baton.rules.yaml"
CASES = REPOSITORY / "tests/deploy/alert_cases.yaml"


@pytest.mark.engine
@pytest.mark.parametrize("arguments", [("check", "rules", RULES), ("test", "rules", CASES)])
def test_promtool_accepts_the_rules(arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_is_seen_to_fire_and_has_its_runbook_entry():
    rules = [rule for g in yaml.safe_load(RULES.read_text())["groups"] for rule in g["rules"]]
    checks = [c for t in yaml.safe_load(CASES.read_text())["tests"] for c in t["alert_rule_test"]]
    names = [rule["alert"] for rule in rules]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == set(names)
    assert re.findall(r"^## (\w+)$", (REPOSITORY / "docs/runbook.md").read_text(), re.M) == names
    for rule in rules:
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"


@pytest.mark.engine
def test_the_dashboards_are_what_their_script_writes(tmp_path):
    subprocess.run(
        [sys.executable, REPOSITORY / "scripts/generate-dashboards", tmp_path], check=True
    )
    written, kept = (
        {path.name: path.read_text() for path in folder.glob("*.json")}
        for folder in (tmp_path, REPOSITORY / "deploy/dashboards")
    )
    assert written == kept
