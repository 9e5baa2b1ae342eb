"""The recipes, installed by Helm into a real kube-apiserver."""

from importlib import import_module

import pytest

from tests.support.cluster import wait_for
from tests.support.kubernetes import CHART, RECIPES, ApiServer, render
from tests.support.pods import pod_templates, workloads

pytestmark = pytest.mark.engine

CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


def define(server, kind, api_version):
    """A stand-in that takes any fields. The tests below check the fields."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    server.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    wait_for(lambda: plural in server.http.get(f"/apis/{api_version}").text, what=kind)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as running:
        for kind, api_version in CUSTOM_KINDS.items():
            define(running, kind, api_version)
        yield running


def install(server, namespace, recipe, *changes):
    place = "--install", "--create-namespace", "-n", namespace
    result = server.helm("upgrade", "k3", CHART, *place, "-f", RECIPES[recipe], *changes)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        *((recipe, "autoscaling.mode=none") for recipe in RECIPES),
        ("k3", "autoscaling.mode=keda,tls.existingSecret=tls,config.security.tls.http=true"),
        ("k3-hopper", "autoscaling.mode=hpa,model.hostPath=/data,model.name=/models/k3"),
    ],
)
def test_the_server_accepts_the_release_and_every_pod_in_it(server, recipe, changes):
    namespace = f"{recipe}-{len(changes)}"
    install(server, namespace, recipe, f"--set={changes}")
    monitors = f"/apis/monitoring.coreos.com/v1/namespaces/{namespace}/servicemonitors"
    assert len(server.http.get(monitors).json()["items"]) == 5

    here = f"/api/v1/namespaces/{namespace}"
    server.create(f"{here}/serviceaccounts", {"metadata": {"name": "default"}})
    for name, workload in workloads(render(recipe, f"--set={changes}")).items():
        for template in pod_templates(workload):
            pod = template | {"metadata": template["metadata"] | {"name": name}}
            server.create(f"{here}/pods", pod, dryRun="All")


def test_an_upgrade_keeps_the_keys(server):
    keys = []
    for replicas in (1, 2):
        install(server, "upgraded", "cpu-trial", f"--set=decode.replicas={replicas}")
        keys.append(server.http.get("/api/v1/namespaces/upgraded/secrets/k3-baton").json()["data"])
    assert keys[0] == keys[1]
    assert len(set(keys[0].values())) == 3


def test_monitors_rules_and_scalers_fit_their_operators_schemas():
    """cloudcoil's models are generated from the operators' own definitions."""
    models = {
        "keda.sh/v1alpha1": "keda.v1alpha1",
        "monitoring.coreos.com/v1": "prometheus_operator.v1",
    }
    changes = "monitoring.prometheus=true,autoscaling.mode=keda"
    changes += ",tls.existingSecret=tls,config.security.tls.http=true"
    checked = set()
    for (kind, _), one in render("k3", f"--set={changes}").items():
        if module := models.get(one["apiVersion"]):
            model = getattr(import_module(f"cloudcoil.models.{module}"), kind).model_validate(one)
            # A field that the schema lacks would be missing here.
            known = model.model_dump(mode="json", by_alias=True, exclude_unset=True)
            assert known["spec"] == one["spec"]
            checked.add(kind)
    assert checked == CUSTOM_KINDS.keys() - {"LeaderWorkerSet"}
