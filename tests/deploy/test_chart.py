"""What the chart renders, held to the code that will read it."""

import json
import ssl
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from baton.launch.ranks import rank_arguments
from baton.launch.topology import read_topology, worker_flags
from cluster_api.access import check_exposure
from cluster_api.config import load_config
from tests.support.certificates import write_certificate
from tests.support.cluster import HOST, baton
from tests.support.kubernetes import CHART, RECIPES, helm, render
from tests.support.pods import pod_templates, resolve_pod, workloads
from tests.support.programs import REPOSITORY

pytestmark = pytest.mark.engine
rendered = cache(render)
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def start_of(objects, component, folder, node_rank=0):
    """The configuration and the vLLM flags that the pod's command gets."""
    template = pod_templates(workloads(objects)[component])[-1 if node_rank else 0]
    group = {"LWS_WORKER_INDEX": str(node_rank), "LWS_LEADER_ADDRESS": "leader"}
    arguments, environment = resolve_pod(objects, template, folder, injected=group)
    flags = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    return load_config(environment=environment), flags


def pool_pods(objects, folder):
    for role in ("prefill", "decode"):
        workload = workloads(objects)[role]
        for node_rank in range(workload["spec"].get("leaderWorkerTemplate", {}).get("size", 1)):
            template = pod_templates(workload)[-1 if node_rank else 0]
            yield role, node_rank, template, *start_of(objects, role, folder, node_rank)


@every_recipe
def test_helm_lint_passes(recipe):
    result = helm("lint", "--strict", CHART, "-f", RECIPES[recipe])
    assert result.returncode == 0, result.stdout + result.stderr


@every_recipe
def test_every_component_loads_its_configuration_and_has_only_its_keys(recipe, tmp_path):
    objects = rendered(recipe)
    assert len(workloads(objects)) == 6
    for component in workloads(objects):
        config, _ = start_of(objects, component, tmp_path)
        is_store = component in ("master", "store")
        assert (config.security.cluster_secret is None) == is_store
        assert (config.security.api_key is not None) == (component in ("gateway", "router"))
        if not is_store:
            check_exposure(config, component)
    router, _ = start_of(objects, "router", tmp_path)
    gateway, _ = start_of(objects, "gateway", tmp_path)
    assert all(("Service", name) in objects for name in router.discovery.services)
    for address in (*gateway.gateway.routers, router.pool.address):
        name, port = address.split(":")
        assert int(port) in [one["port"] for one in objects["Service", name]["spec"]["ports"]]


@every_recipe
def test_pods_have_the_gpus_and_ports_of_the_ranks_that_they_start(recipe, tmp_path):
    objects, served = rendered(recipe), {"prefill": [], "decode": []}
    for role, node_rank, template, config, flags in pool_pods(objects, tmp_path):
        topology = read_topology(worker_flags(config, role, flags))
        (container,) = template["spec"]["containers"]
        gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
        assert gpus * topology.nnodes == topology.ranks_per_engine * topology.data_parallel_size
        service = objects["Service", f"k3-baton-{role}-ranks"]["spec"]
        index = {"leaderworkerset.sigs.k8s.io/worker-index": str(node_rank)}
        is_selected = (
            service["selector"].items() <= (template["metadata"]["labels"] | index).items()
        )
        assert is_selected == ("startupProbe" in container) == (not topology.is_follower)
        if topology.is_group:
            ranks = rank_arguments(config, role, topology, flags)
            opened = {int(a.split("=")[1]) for rank in ranks for a in rank[:3] if "port=" in a}
            assert opened == {port["port"] for port in service["ports"]}
            served[role] += [read_topology(rank[4:]).data_parallel_rank for rank in ranks]
        grace_seconds = template["spec"]["terminationGracePeriodSeconds"]
        assert grace_seconds > config.health.drain_seconds + 5
        if probe := container.get("readinessProbe"):  # routers keep a pod for as long as it drains
            unready_seconds = probe["periodSeconds"] * (probe["failureThreshold"] - 1)
            assert unready_seconds > config.health.drain_seconds + 5
    assert served["decode"] == (list(range(16)) if recipe in ("k3", "k3-dspark") else [])


@every_recipe
def test_vllms_own_parsers_take_every_flag(recipe, tmp_path):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    objects = rendered(recipe)
    engine = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    for role, _, _, config, given in pool_pods(objects, tmp_path):
        topology = read_topology(worker_flags(config, role, given))
        if topology.is_group:
            given = rank_arguments(config, role, topology, given)[-1][4:]
        parsed, unknown = engine.parse_known_args(worker_flags(config, role, given))
        assert not unknown
        for kind in ("tensor", "pipeline", "data", "decode_context"):
            name = f"{kind}_parallel_size"
            assert getattr(parsed, name) == getattr(topology, name)
        assert topology.decode_context_parallel_size == (8 if "dcp" in recipe else 1)
        if parsed.kv_cache_dtype == "fp8":
            assert parsed.attention_config.use_prefill_query_quantization
        if "dspark" in recipe:
            assert parsed.speculative_config["method"] == "dspark"
    config, _ = start_of(objects, "gateway", tmp_path)
    frontend = make_arg_parser(FlexibleArgumentParser(add_help=False))
    assert not frontend.parse_known_args([*config.vllm_args, *config.gateway.vllm_args])[1]


def may_reach(objects, source_labels, component, port, is_in_namespace=True):
    def selects(peer):
        selector = peer.get("podSelector", {})
        return (
            (is_in_namespace or peer.get("namespaceSelector") == {})
            and selector.get("matchLabels", {}).items() <= source_labels.items()
            and all(
                source_labels.get(one["key"]) in one["values"]
                for one in selector.get("matchExpressions", ())
            )
        )

    policy = objects["NetworkPolicy", f"k3-baton-{component}"]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels_of(objects, component)
    return any(
        (not rule.get("from") or any(map(selects, rule["from"])))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for rule in policy["ingress"]
    )


def labels_of(objects, component):
    return pod_templates(workloads(objects)[component])[0]["metadata"]["labels"]


@pytest.mark.parametrize("changes", [(), ("--set-json=networkPolicy.metricsFrom=[]",)])
def test_mooncakes_ports_are_closed_to_all_but_its_own_pods(changes):
    objects, movers = rendered("k3", *changes), ("prefill", "decode", "store", "master")
    prometheus = {"app.kubernetes.io/name": "prometheus"}
    other_release = labels_of(objects, "decode") | {"app.kubernetes.io/instance": "other"}
    strangers = [
        {},
        prometheus,
        other_release,
        *(labels_of(objects, c) for c in ("gateway", "router")),
    ]
    for target in movers:
        for port in (8200, 15123):
            assert all(may_reach(objects, labels_of(objects, c), target, port) for c in movers)
            assert not any(may_reach(objects, labels, target, port) for labels in strangers)
            assert not may_reach(objects, labels_of(objects, "decode"), target, port, False)
    assert may_reach(objects, labels_of(objects, "router"), "decode", 8107)
    assert not may_reach(objects, {}, "decode", 8107)
    assert may_reach(objects, prometheus, "decode", 9107, False) == (not changes)


def test_a_change_to_the_router_restarts_no_worker():
    before = workloads(rendered("k3"))
    changes = "--set=config.autoscale.high_load=0.9,decode.replicas=3,gateway.vllmArgs={--seed=1}"
    after = workloads(rendered("k3", changes))
    changed = {c for c in before if pod_templates(before[c]) != pod_templates(after[c])}
    assert changed == {"router", "gateway"}


@pytest.mark.parametrize("mode", ["keda", "hpa"])
def test_autoscalers_own_the_replicas_within_the_routers_bounds(mode, tmp_path):
    objects = rendered("k3", f"--set=autoscaling.mode={mode},decode.maxReplicas=7")
    kind = {"keda": "ScaledObject", "hpa": "HorizontalPodAutoscaler"}[mode]
    for role in ("prefill", "decode"):
        spec = objects[kind, f"k3-baton-{role}"]["spec"]
        target = objects[spec["scaleTargetRef"]["kind"], spec["scaleTargetRef"]["name"]]
        assert target["apiVersion"] == spec["scaleTargetRef"]["apiVersion"]
        assert "replicas" not in target["spec"]
        assert "baton_wanted_workers" in json.dumps(spec)
    assert start_of(objects, "router", tmp_path)[0].autoscale.max_decode == 7


@pytest.mark.parametrize(("is_on", "expected"), [("true", {"gateway", "router"}), ("false", set())])
def test_prometheus_gets_the_admin_key_only_for_tenants_usage(is_on, expected):
    objects = rendered("k3", f"--set=monitoring.prometheus=true,monitoring.tenantUsage={is_on}")
    key = {"credentials": {"name": "k3-baton", "key": "admin-key"}}
    assert expected == {
        name.removeprefix("k3-baton-")
        for (kind, name), one in objects.items()
        if kind == "ServiceMonitor" and one["spec"]["endpoints"][0].get("authorization") == key
    }


def test_the_chart_ships_every_dashboard_and_alert():
    objects, source = rendered("k3", "--set=monitoring.prometheus=true"), REPOSITORY / "deploy"
    shipped = objects["ConfigMap", "k3-baton-dashboards"]["data"]
    assert {name: json.loads(text) for name, text in shipped.items()} == {
        f"baton-{path.name}": json.loads(path.read_text())
        for path in (source / "dashboards").glob("*.json")
    }
    rules = yaml.safe_load((source / "alerts" / "baton.rules.yaml").read_text())
    assert objects["PrometheusRule", "k3-baton-alerts"]["spec"] == rules


def test_a_colocated_cluster_without_a_pool_has_neither(tmp_path):
    objects = rendered("cpu-trial", "--set=prefill.replicas=0,store.replicas=0")
    assert workloads(objects).keys() == {"gateway", "router", "decode"}
    assert not [name for _, name in objects if "prefill" in name or "master" in name]
    assert start_of(objects, "router", tmp_path)[0].prefill.count == 0
    assert not start_of(objects, "decode", tmp_path)[0].pool.is_used


def test_tls_reaches_every_component_and_its_probes(tmp_path):
    objects = rendered("k3", "--set=tls.existingSecret=certificate")
    for component in ("gateway", "router", "decode"):
        assert start_of(objects, component, tmp_path)[0].security.tls.server_name
        (container,) = pod_templates(workloads(objects)[component])[0]["spec"]["containers"]
        assert "grpc" not in container["readinessProbe"]


def specs_of(objects):
    return {name: pod_templates(one)[-1]["spec"] for name, one in workloads(objects).items()}


def test_on_the_hosts_network_workers_reach_the_master_and_leave_node_exporters_port(tmp_path):
    objects = rendered("k3", "--set=network.host=true,network.nodeCidrs={10.0.0.0/24}")
    on_host = {name: spec for name, spec in specs_of(objects).items() if spec.get("hostNetwork")}
    assert on_host.keys() == {"prefill", "decode", "store"}
    assert {spec["dnsPolicy"] for spec in on_host.values()} == {"ClusterFirstWithHostNet"}
    ports = {
        one["name"]: one["containerPort"] for one in on_host["decode"]["containers"][0]["ports"]
    }
    assert ports["metrics-0"] == start_of(objects, "decode", tmp_path)[0].worker.metrics_port
    assert 9100 not in ports.values() and len(set(ports.values())) == 16
    any_port = objects["NetworkPolicy", "k3-baton-master"]["spec"]["ingress"][0]
    assert {"ipBlock": {"cidr": "10.0.0.0/24"}} in any_port["from"]


def test_a_secondary_network_reaches_the_pods_that_move_state():
    objects = rendered("k3", "--set=network.attachments={rail0,net/rail1}")
    for name, workload in workloads(objects).items():
        (template,) = pod_templates(workload)
        networks = template["metadata"]["annotations"].get("k8s.v1.cni.cncf.io/networks")
        assert networks == ("rail0,net/rail1" if name in ("prefill", "decode", "store") else None)


@pytest.mark.parametrize("changes", ["kernelCache.existingClaim=", "kernelCache.existingClaim=a"])
def test_compiled_kernels_outlive_their_pod(changes):
    spec = specs_of(rendered("k3", f"--set={changes}"))["decode"]
    (container,) = spec["containers"]
    lasting = {one["name"] for one in spec["volumes"] if "emptyDir" not in one}
    folders = tuple(m["mountPath"] for m in container["volumeMounts"] if m["name"] in lasting)
    variables = {one["name"]: one.get("value") for one in container["env"]}
    assert variables["HOME"].startswith(folders)
    assert variables["TORCHINDUCTOR_CACHE_DIR"].startswith(folders)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"requests": {"memory": "256Gi"}}, {"requests": "786432Mi"}),
        ({"requests": {"memory": 1 << 30}}, {"requests": "525312Mi"}),
        ({"requests": {"memory": "1.5G"}}, {"requests": "525719Mi"}),
        ({"limits": {"memory": "1Ti"}}, {"requests": "1572864Mi", "limits": "1572864Mi"}),
        ({}, {"requests": "524288Mi"}),
    ],
)
def test_a_pod_asks_for_the_host_tiers_of_its_ranks(given, expected, tmp_path):
    own = "--set=decode.dataParallel=16,decode.nodes=2,decode.hostCacheGiB=64"
    objects = render(None, own, f"--set-json=decode.resources={json.dumps(given)}")
    for role, tier_bytes, wanted in (("decode", 64 << 30, expected), ("prefill", 0, {})):
        resources = specs_of(objects)[role]["containers"][0]["resources"]
        assert {kind: one["memory"] for kind, one in resources.items() if "memory" in one} == wanted
        assert start_of(objects, role, tmp_path)[0].host_cache.memory_bytes == tier_bytes


def test_gateways_may_write_their_trace_to_a_claim_and_not_to_the_model(tmp_path):
    objects = rendered("k3", "--set=gateway.traceClaim=mine")
    spec = specs_of(objects)["gateway"]
    claims = {one["name"]: one.get("persistentVolumeClaim") for one in spec["volumes"]}
    assert claims["traces"] == {"claimName": "mine"} and claims["models"]["readOnly"]
    path = start_of(objects, "gateway", tmp_path)[0].gateway.trace_path
    assert {"name": "traces", "mountPath": str(path)} in spec["containers"][0]["volumeMounts"]
    assert spec["securityContext"]["fsGroup"] == spec["securityContext"]["runAsGroup"]


def test_new_admission_settings_reach_the_routers_and_restart_nothing():
    before, after = rendered("k3"), rendered("k3", "--set=config.admission.max_queued_requests=7")
    assert workloads(before) == workloads(after)
    assert "max_queued_requests: 7" in after["ConfigMap", "k3-baton-router"]["data"]["config.yaml"]


def test_a_gateways_rollout_waits_as_long_as_a_workers():
    found = workloads(rendered("k3", "--set=model.loadSeconds=9000,model.downloadSeconds=500"))
    for name in ("gateway", "prefill"):
        assert found[name]["spec"]["progressDeadlineSeconds"] > 9500


def test_values_kept_from_the_first_release_render_without_the_newer_ones():
    """`helm upgrade --reuse-values` leaves out the new chart's defaults."""
    newer = "network kernelCache model.revision model.offline model.downloadSeconds"
    newer += " gateway.traceClaim workers.hostCacheGiB"
    without = rendered("k3", "--set=" + ",".join(f"{name}=null" for name in newer.split()))
    defaults = rendered("k3", "--set=kernelCache.hostPath=,workers.hostCacheGiB=0")
    assert workloads(without) == workloads(defaults)


def test_helm_test_trusts_the_gateways_certificate(tmp_path):
    tls = write_certificate(tmp_path)
    changes = "tls.existingSecret=tls,config.security.tls.http=true,tls.serverName=127.0.0.1"
    (container,) = rendered("k3", f"--set={changes}")["Pod", "k3-baton-verify"]["spec"][
        "containers"
    ]
    command, url, ca_file, name = container["args"]
    assert url == "--url=https://k3-baton-gateway:8000"
    assert ca_file == f"--ca-file={container['volumeMounts'][0]['mountPath']}/ca.crt"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls["cert_file"], tls["key_file"])
    with HTTPServer((HOST, 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        here = f"--url=https://localhost:{server.server_port}", f"--ca-file={tls['cert_file']}"
        trusted, misnamed = (baton(command, *here, *extra).stderr for extra in ([name], []))
        server.shutdown()
    assert "answered 501" in trusted and "CERTIFICATE_VERIFY_FAILED" in misnamed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("config.host_cache.memory_bytes=1GiB", "config.host_cache.memory_bytes is set by"),
        ("workers.resources.requests.memory=256GB", "is not an amount of memory"),
        ("config.gateway.trace_path=traces", "trace_path must be a folder of its own"),
        ("network.host=true", "network.nodeCidrs"),
        ("network.host=true,network.attachments={a}", "exclude each other"),
        ("model.name=k3-mini,model.revision=v1", "model.revision needs"),
        ("model.size=,model.offline=true", "model.offline needs"),
        ("decode.replcas=2", "replcas"),
        ("decode.replicas=0", "decode/replicas"),
        ("decode.nodes=3", "decode.dataParallel must be a multiple of decode.nodes"),
        ("vllmArgs={-tp,4}", "set tensorParallel"),
        ("vllmArgs={--pipeline-parallel-size=2}", "pipelineParallel"),
        ("prefill.pipelineParallel=2,prefill.nodes=3", "x pipelineParallel must be a multiple"),
        ("prefill.decodeContextParallel=3", "must divide prefill.tensorParallel"),
        ("config.security.api_key=secret", "use secrets.existingSecret"),
        ("config.worker.port=9", "config.worker.port is set by the chart"),
        ("autoscaling.mode=hpa,decode.replicas=9", "maxReplicas is less"),
        ("autoscaling.mode=keda,config.autoscale.change_roles=true", "change_roles"),
    ],
)
def test_a_wrong_value_is_refused_by_name(change, message):
    result = helm("template", "k3", CHART, "-f", RECIPES["k3"], f"--set={change}")
    assert result.returncode != 0
    assert message in result.stderr
