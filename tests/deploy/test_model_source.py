"""The chart's revision, from its values to the files that each pod reads."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.hub import COMMITS, MODEL, running_hub
from tests.support.kubernetes import render
from tests.support.pods import pod_templates, resolve_pod, workloads
from tests.support.programs import REPOSITORY

pytestmark = pytest.mark.engine

FIND = """
import sys
from baton.models import configured_model
from cluster_api.config import load_config
files = configured_model(load_config(), with_weights=sys.argv[1] != "gateway")
print((files.folder / "config.json").read_text())
"""


def run_in(objects, component, folder, hub, command=None):
    """With the pod's environment, and the volumes that it mounts under `folder`."""
    template = pod_templates(workloads(objects)[component])[0]
    environment = resolve_pod(objects, template, folder)[1]
    mounts = tuple(one["mountPath"] for one in template["spec"]["containers"][0]["volumeMounts"])
    for name, value in environment.items():
        if value.startswith(mounts) and not value.startswith(str(folder)):
            owner = "" if value.startswith("/models") else component
            environment[name] = f"{folder / owner}{value}"
    environment |= hub | {"PYTHONPATH": str(REPOSITORY)}
    environment["PATH"] = os.path.dirname(sys.executable)
    command = command or [sys.executable, "-c", FIND, component]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def revision_in(*arguments):
    result = run_in(*arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["revision"]


@pytest.mark.parametrize("revision", [COMMITS["v1"], "v1"])
def test_every_pod_gets_the_pinned_revision_and_restarts_without_the_hub(revision, tmp_path):
    values = f"--set-string=model.name={MODEL},model.revision={revision}"
    objects = render("k3", values)
    (download,) = pod_templates(workloads(objects)["prefill"])[0]["spec"]["initContainers"]
    with running_hub() as hub:
        assert run_in(objects, "prefill", tmp_path, hub, download["command"]).returncode == 0
    (snapshot,) = tmp_path.glob("models/huggingface/hub/*/snapshots/*")
    assert (snapshot / "model.safetensors").read_text() == "v1"

    assert run_in(objects, "prefill", tmp_path, hub, download["command"]).returncode == 0
    assert [revision_in(objects, name, tmp_path, hub) for name in ("decode", "gateway")] == [
        "v1"
    ] * 2
    offline = render("k3", values, "--set=model.offline=true,model.existingClaim=mine")
    assert "initContainers" not in pod_templates(workloads(offline)["prefill"])[0]["spec"]
    assert revision_in(offline, "gateway", tmp_path, hub) == "v1"


def test_a_gateway_without_the_volume_asks_the_hub_for_the_same_revision(tmp_path):
    def found(revision):
        values = f"model.name={MODEL},model.hostPath=/data,model.revision={revision}"
        return run_in(render("k3", f"--set={values}"), "gateway", tmp_path, hub)

    with running_hub() as hub:
        assert json.loads(found("v1").stdout) == {"revision": "v1"}
        assert json.loads(found("").stdout) == {"revision": "main"}
        assert "did not give its revision 'v9'" in found("v9").stderr
    assert not (tmp_path / "models").exists()
