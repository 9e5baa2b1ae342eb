"""The recipes, installed by Helm into a real kube-apiserver, and placed by the real scheduler."""

from collections import defaultdict
from importlib import import_module

import pytest

from tests.support.cluster import wait_for
from tests.support.kubernetes import CHART, RECIPES, ApiServer, render
from tests.support.nodes import make_site
from tests.support.pods import pod_templates, workloads

pytestmark = pytest.mark.engine

NUM_GPU_NODES = {"cpu-trial": 0, "k3": 3, "k3-dspark": 3, "k3-hopper": 4}
NUM_GPU_NODES |= {"k3-dcp": 2, "k3-dcp-dspark": 2, "k3-b200": 4}
CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


def define(server, kind, api_version):
    """A stand-in that takes any fields. The tests below check the fields."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True}
    if kind == "LeaderWorkerSet":
        count = {"properties": {"replicas": {"type": "integer", "default": 1}}}
        anything |= {"properties": {"spec": anything | count}}
        paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        served["subresources"] = {"scale": paths}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [served | {"schema": {"openAPIV3Schema": anything}}],
    }
    body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    server.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    wait_for(lambda: plural in server.http.get(f"/apis/{api_version}").text, what=kind)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as running:
        for kind, api_version in CUSTOM_KINDS.items():
            define(running, kind, api_version)
        running.start_controllers()
        yield running


def install(server, namespace, recipe, *changes):
    place = "--install", "--create-namespace", "-n", namespace
    result = server.helm("upgrade", "k3", CHART, *place, "-f", RECIPES[recipe], *changes)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def place(server, namespace, num_gpu_nodes, recipe, changes):
    """Installs it on new nodes. Returns each component's nodes, with None for a pod left out."""
    make_site(server, namespace, num_gpu_nodes)
    install(server, namespace, recipe, f"--set={changes}")
    here, objects = f"/api/v1/namespaces/{namespace}", server.release(namespace)
    wait_for(lambda: server.http.get(f"{here}/serviceaccounts/default").is_success, 60)
    server.create(f"{here}/pods", objects["Pod", "k3-baton-verify"])
    num_pods = 1
    for name, workload in workloads(objects).items():
        size = workload["spec"].get("leaderWorkerTemplate", {}).get("size", 1)
        count = workload["spec"].get("replicas", 1) * size
        num_pods += count
        if workload["kind"] == "LeaderWorkerSet":  # its controller is not here
            for index in range(count):
                template = pod_templates(workload)[-1 if index % size else 0]
                metadata = template["metadata"] | {"name": f"{name}-{index}"}
                server.create(f"{here}/pods", template | {"metadata": metadata})

    def is_decided(pod):
        messages = [one.get("message", "") for one in pod["status"].get("conditions", ())]
        return messages and not any("PersistentVolumeClaim" in text for text in messages)

    def decided_pods():
        pods = server.http.get(f"{here}/pods").json()["items"]
        return len(pods) == num_pods and all(map(is_decided, pods)) and pods

    nodes = defaultdict(list)
    for pod in wait_for(decided_pods, 90, "the scheduler"):
        component = pod["metadata"]["labels"]["app.kubernetes.io/component"]
        nodes[component].append(pod["spec"].get("nodeName"))
    return nodes


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        *((recipe, "autoscaling.mode=none") for recipe in RECIPES),
        ("k3", "autoscaling.mode=keda,tls.existingSecret=tls,config.security.tls.http=true"),
        ("k3", "network.host=true,network.nodeCidrs={10.0.0.0/24},kernelCache.hostPath="),
        ("k3-hopper", "autoscaling.mode=hpa,model.hostPath=/data,model.name=/models/k3"),
    ],
)
def test_every_pod_is_placed_on_the_machines_that_its_recipe_names(server, recipe, changes):
    namespace = f"{recipe}-{len(changes)}"
    nodes = place(server, namespace, NUM_GPU_NODES[recipe], recipe, changes)
    assert len(nodes) == 7 and all(map(all, nodes.values())), nodes
    if NUM_GPU_NODES[recipe]:
        assert len({*nodes["prefill"], *nodes["decode"]}) == NUM_GPU_NODES[recipe]
        assert all("gpu" in node for node in nodes["store"])
        assert {*nodes["gateway"], *nodes["router"], *nodes["master"]} == {f"{namespace}-cpu"}
    monitors = f"/apis/monitoring.coreos.com/v1/namespaces/{namespace}/servicemonitors"
    assert len(server.http.get(monitors).json()["items"]) == 5


def test_pods_stay_out_without_a_toleration_or_enough_gpus(server):
    nodes = place(server, "short", 2, "k3", "store.tolerations[0].key=another")
    assert nodes["store"] == [None, None]
    assert [*nodes["prefill"], *nodes["decode"]].count(None) == 1


@pytest.mark.parametrize(
    "path",
    [
        "/apis/apps/v1/namespaces/{}/deployments/k3-baton-prefill",
        "/apis/leaderworkerset.x-k8s.io/v1/namespaces/{}/leaderworkersets/k3-baton-decode",
    ],
    ids=["Deployment", "LeaderWorkerSet"],
)
def test_an_upgrade_changes_a_running_count_only_when_the_values_do(server, path):
    role = path.rpartition("-")[2]
    namespace = f"scaled-{role}"
    path = path.format(namespace)

    def upgrade(replicas, mode):
        install(
            server, namespace, "k3", f"--set={role}.replicas={replicas},autoscaling.mode={mode}"
        )
        return server.http.get(path).json()["spec"]["replicas"]

    make_site(server, namespace, 0)
    assert upgrade(2, "none") == 2
    assert upgrade(3, "none") == 3
    assert upgrade(1, "hpa") == 3
    server.patch(f"{path}/scale", {"spec": {"replicas": 4}})
    assert upgrade(2, "keda") == 4
    assert upgrade(2, "none") == 4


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
