"""The chart's containers under runc. The test stands in for the kubelet, DNS and EndpointSlices."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx

from tests.support.answers import assert_same, complete, prompt_of
from tests.support.cluster import START_SECONDS, wait_for
from tests.support.containers import NODE, Node, cuda_image
from tests.support.kubernetes import CHART, RECIPES, ApiServer, render
from tests.support.own_network import as_root, in_own_network
from tests.support.pods import pod_templates, workloads

NAMES = ("prefill", "decode", "gateway", "router", "master", "store", "verify")
ADDRESSES = {f"k3-baton-{name}": f"10.99.0.{number}" for number, name in enumerate(NAMES, 2)}
MASTER = f"http://{ADDRESSES['k3-baton-master']}:8201"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices"
PROBES = "startupProbe", "readinessProbe", "livenessProbe"
# Six pods and an API server share this machine with other tests.
PATIENT = "--set=config.transfer.timeout_seconds=60"
eventually = partial(wait_for, seconds=START_SECONDS)

PUT_AND_GET = """
import os
from kv_transfer.pool.mooncake import connect
store = connect("k3-baton-master:8200", os.environ["VLLM_HOST_IP"], "tcp", "")
value = os.urandom(1 << 19)
assert store.put("key", value) == 0 and store.get("key") == value
print(open("/proc/self/maps").read(), flush=True)
os._exit(0)
"""


def publish(server, objects, role, service_name=None, **conditions):
    service = objects["Service", f"k3-baton-{role}-ranks"]
    labels = {"kubernetes.io/service-name": service_name or service["metadata"]["name"]}
    body = {
        "metadata": {"name": service_name or role, "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [ADDRESSES[f"k3-baton-{role}"]], "conditions": conditions}],
        "ports": [{"name": one["name"], "port": one["port"]} for one in service["spec"]["ports"]],
    }
    server.create(SLICES, body)


def start(node, objects, name, **image):
    return node.run(
        objects, f"k3-baton-{name}", pod_templates(workloads(objects)[name])[0], **image
    )


def service_account(server, token, folder):
    folder.mkdir()
    (folder / "token").write_text(token)
    (folder / "ca.crt").write_bytes(server.authority.read_bytes())
    port = str(urlsplit(server.url).port)
    return {
        "mounts": {"/var/run/secrets/kubernetes.io/serviceaccount": folder},
        "environment": {"KUBERNETES_SERVICE_HOST": NODE, "KUBERNETES_SERVICE_PORT": port},
    }


def assert_confined(pod, uid, capabilities, is_read_only):
    status = pod.execute("cat", "/proc/self/status").stdout
    assert f"Uid:\t{uid}\t" in status and "NoNewPrivs:\t1" in status
    assert f"CapEff:\t{capabilities:016x}" in status
    assert ("Read-only" in pod.execute("touch", "/file").stderr) == is_read_only


@as_root
@in_own_network
def test_the_cpu_recipes_containers_find_each_other_and_serve_a_handoff(tmp_path):
    with Node(tmp_path, ADDRESSES) as node, ApiServer(tmp_path, NODE) as server:
        place = "--create-namespace", "-n", "serving"
        values = "-f", RECIPES["cpu-trial"], PATIENT, "--set=config.gateway.trace_path=/traces"
        result = server.helm("install", "k3", CHART, *place, *values)
        assert result.returncode == 0, result.stderr
        objects = server.release("serving")
        router = pod_templates(workloads(objects)["router"])[0]["spec"]
        token = server.token_of("serving", router["serviceAccountName"])
        images = {"router": service_account(server, token, tmp_path / "account")}
        pods = {name: start(node, objects, name, **images.get(name, {})) for name in NAMES[:-1]}

        as_router = server.client(token)
        for path in ("/api/v1/namespaces/serving/secrets", SLICES.replace("serving", "default")):
            assert as_router.get(path).status_code == 403
        assert as_router.post(SLICES, json={}).status_code == 403

        gateway = pods["gateway"]
        key = objects["Secret", "k3-baton"]["data"]["api-key"]
        http = httpx.Client(base_url=f"http://{gateway.address}:8000", trust_env=False, timeout=120)
        http.headers["authorization"] = f"Bearer {b64decode(key).decode()}"
        cluster = SimpleNamespace(http=http, model="k3-mini")

        def roles():
            for pod in pods.values():
                pod.assert_running()
            with suppress(httpx.ConnectError):
                if (view := http.get("/v1/cluster")).is_success:
                    workers = view.json()["workers"]
                    return sorted(w["role"] if w["state"] == "ready" else "?" for w in workers)

        for name in pods.keys() - {"gateway"}:
            eventually(lambda n=name: roles() is not None and pods[n].passes(*PROBES), what=name)
        assert_confined(gateway, 10001, 0, is_read_only=True)
        assert_confined(pods["decode"], 0, 0b10, is_read_only=False)  # DAC_OVERRIDE
        assert roles() == []
        eventually(lambda: gateway.passes("startupProbe"))
        assert not gateway.passes("readinessProbe")
        publish(server, objects, "prefill", service_name="another-release")
        publish(server, objects, "decode", ready=True)
        eventually(lambda: roles() == ["decode"] and gateway.passes(*PROBES))
        expected = complete(cluster, prompt_of(300))

        publish(server, objects, "prefill", ready=True)
        eventually(lambda: roles() == ["decode", "prefill"])
        server.kill()
        moved = complete(cluster, prompt_of(300), "disaggregated")
        assert_same(moved, expected)
        assert moved.moved_bytes > 0
        eventually(lambda: http.get(f"{MASTER}/get_all_keys").text.strip(), what="a pool entry")

        hook = objects["Pod", "k3-baton-verify"]
        assert hook["metadata"]["annotations"]["helm.sh/hook"] == "test"
        verify = node.run(objects, "k3-baton-verify", hook)
        server.start()
        assert verify.process.wait(240) == 0, verify.log.read_text()
        assert "disaggregated" in verify.log.read_text()

        server.http.delete(f"{SLICES}/prefill").raise_for_status()
        eventually(lambda: roles() == ["decode"])
        assert_same(complete(cluster, prompt_of(300)), expected)
        eventually(lambda: any(path.stat().st_size for path in gateway.volume("traces").iterdir()))

        # A new tenant needs no restart. Its stream outlasts the gateway's SIGTERM.
        tenants = json.dumps({"new": {"keys": ["new-key"]}}, indent="\t")
        objects["Secret", "k3-baton"]["data"]["tenants"] = b64encode(tenants.encode()).decode()
        for pod in pods.values():
            pod.update_volumes(objects)
        http.headers["authorization"] = "Bearer new-key"
        eventually(lambda: http.get("/v1/models").is_success, what="the new key")
        body = {"model": "k3-mini", "prompt": [40], "max_tokens": 60, "ignore_eos": True}
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            gateway.terminate()
            *_, last, done = filter(None, lines)
        assert '"length"' in last and done == "data: [DONE]"
        assert gateway.wait() == 0, gateway.log.read_text()[-3000:]

        pods["decode"].terminate()
        assert pods["decode"].wait() == 0, pods["decode"].log.read_text()[-3000:]


@as_root
@in_own_network
def test_the_master_and_the_store_run_the_images_cuda_wheel_without_a_driver(tmp_path):
    objects = render("k3", "--set=rdma.enabled=false,store.sizeGiB=1")
    with Node(tmp_path, ADDRESSES) as node:
        bare = start(node, objects, "store", **cuda_image(with_stub=False))
        assert bare.process.wait(60) != 0
        assert "needs NVIDIA's driver, or else its stub" in bare.log.read_text()
        bare.remove()

        master, store = (start(node, objects, name, **cuda_image()) for name in ("master", "store"))
        eventually(lambda: master.passes(*PROBES), what="the master")
        eventually(lambda: store.passes() and "lending 1024 MiB" in store.log.read_text())
        client = master.execute("python", "-c", PUT_AND_GET)
        assert client.returncode == 0, client.stderr
        assert "cuda13.libs" in client.stdout and "stubs/libcuda.so" in client.stdout
