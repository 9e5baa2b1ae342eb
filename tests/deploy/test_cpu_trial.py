"""The CPU recipe, with this test standing in for the kubelet and the EndpointSlice controller.

Each pod is a local process with the chart's own command, environment and configuration, on an
address of its own. The API server refuses loopback endpoints, hence the private network.
"""

import signal
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import grpc
import httpx
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.answers import assert_same, complete, prompt_of
from tests.support.cluster import component, wait_for
from tests.support.kubernetes import CHART, RECIPES, ApiServer
from tests.support.own_network import in_own_network
from tests.support.pods import pod_templates, resolve_pod, workloads
from tests.support.programs import program

NAMES = ("gateway", "router", "master", "store", "prefill", "decode")
ADDRESSES = {name: f"10.99.0.{number}" for number, name in enumerate(NAMES, 1)}
SLICES = "/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices"


def give_addresses(folder):
    for address in ADDRESSES.values():
        subprocess.run([program("ip"), "address", "add", address, "dev", "lo"], check=True)
    names = "".join(f"{address} k3-baton-{name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)


def install(server):
    place = "--create-namespace", "-n", "serving"
    result = server.helm("install", "k3", CHART, *place, "-f", RECIPES["cpu-trial"])
    assert result.returncode == 0, result.stderr
    objects = yaml.safe_load_all(server.helm("get", "manifest", "k3", "-n", "serving").stdout)
    return {(one["kind"], one["metadata"]["name"]): one for one in objects if one}


def publish(server, objects, role, service_name=None, **conditions):
    service = objects["Service", f"k3-baton-{role}-ranks"]
    labels = {"kubernetes.io/service-name": service_name or service["metadata"]["name"]}
    body = {
        "metadata": {"name": service_name or role, "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [ADDRESSES[role]], "conditions": conditions}],
        "ports": [{"name": one["name"], "port": one["port"]} for one in service["spec"]["ports"]],
    }
    server.create(SLICES, body)


def passes_probe(name, template):
    probe = template["spec"]["containers"][0]["readinessProbe"]["grpc"]
    with (
        grpc.insecure_channel(f"{ADDRESSES[name]}:{probe['port']}") as channel,
        suppress(grpc.RpcError),
    ):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
        return answer.status == health_pb2.HealthCheckResponse.SERVING


@in_own_network
def test_a_router_with_the_charts_rights_finds_and_drops_real_workers(tmp_path):
    give_addresses(tmp_path)
    with ApiServer(tmp_path) as server, ExitStack() as running:
        objects = install(server)
        templates = {name: pod_templates(one)[0] for name, one in workloads(objects).items()}
        token = server.token_of("serving", templates["router"]["spec"]["serviceAccountName"])
        pods = {}
        for name, template in templates.items():
            arguments, environment = resolve_pod(objects, template, tmp_path, ADDRESSES[name])
            # They share one network and one disk.
            environment |= {"BATON_HOST": ADDRESSES[name], "GLOO_SOCKET_IFNAME": "lo"}
            del environment["HOME"]
            if name == "router":
                kubeconfig = server.write_kubeconfig("router", token)
                environment["BATON_DISCOVERY__KUBECONFIG"] = str(kubeconfig)
            started = component(tmp_path, name, *arguments, environment=environment)
            pods[name] = running.enter_context(started)

        as_router = server.client(token)
        for path in ("/api/v1/namespaces/serving/secrets", SLICES.replace("serving", "default")):
            assert as_router.get(path).status_code == 403
        assert as_router.post(SLICES, json={}).status_code == 403

        key = pods["gateway"].environment["BATON_SECURITY__API_KEY"]
        http = httpx.Client(base_url="http://k3-baton-gateway:8000", trust_env=False, timeout=120)
        http.headers["authorization"] = f"Bearer {key}"
        cluster = SimpleNamespace(http=http, model="k3-mini")

        def roles():
            for pod in pods.values():
                assert not pod.has_exited, pod.explain_exit()
            with suppress(httpx.ConnectError):
                if (view := http.get("/v1/cluster")).is_success:
                    workers = view.json()["workers"]
                    return sorted(w["role"] if w["state"] == "ready" else "?" for w in workers)

        for name in ("router", "prefill", "decode"):
            wait_for(
                lambda n=name: roles() is not None and passes_probe(n, templates[n]), 200, name
            )
        assert roles() == []
        publish(server, objects, "prefill", service_name="another-release")
        publish(server, objects, "decode", ready=True)
        wait_for(lambda: roles() == ["decode"])
        expected = complete(cluster, prompt_of(300))

        publish(server, objects, "prefill", ready=True)
        wait_for(lambda: roles() == ["decode", "prefill"])
        server.kill()
        moved = complete(cluster, prompt_of(300), "disaggregated")
        assert_same(moved, expected)
        assert moved.moved_bytes > 0
        master = f"http://{ADDRESSES['master']}:8201"
        assert http.get(f"{master}/health").is_success
        wait_for(lambda: http.get(f"{master}/get_all_keys").text.strip(), what="a pooled snapshot")

        server.start()
        server.http.delete(f"{SLICES}/prefill").raise_for_status()
        wait_for(lambda: roles() == ["decode"], 60)
        assert_same(complete(cluster, prompt_of(300)), expected)

        stopped = pods.pop("decode")
        stopped.process.send_signal(signal.SIGTERM)
        assert (
            stopped.process.wait(templates["decode"]["spec"]["terminationGracePeriodSeconds"]) == 0
        )
        server.http.delete(f"{SLICES}/decode").raise_for_status()
        wait_for(lambda: roles() == [])
