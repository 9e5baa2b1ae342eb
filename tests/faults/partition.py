"""The scenario of test_partition.py. It must run as root of a network namespace of its own.

near: the client, the router and a decode worker  ==veth==  far: another decode worker
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc

from cluster_api.exits import end_with_parent
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto import router_pb2
from cluster_api.proto.router_pb2_grpc import RouterStub
from tests.support.answers import fresh_salt, prompt_of
from tests.support.cluster import START_SECONDS, wait_for

NEAR, FAR = "10.77.0.1", "10.77.0.2"
SMALL = "--max-model-len=1024", f"--kv-cache-memory-bytes={128 << 20}"
SAMPLING = pb.Sampling(max_tokens=120, seed=3, frequency_penalty=0.3, ignore_eos=True)


def main(ip, folder, processes):
    def start(name, *command):
        log = processes.enter_context((folder / f"{name}.log").open("w"))
        child = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=end_with_parent)
        processes.callback(child.kill)
        return child

    def baton(name, host, *arguments, inside=()):
        flags = f"--host={host}", "--set=security.allow_unauthenticated=true"
        start(name, *inside, sys.executable, "-m", "baton", arguments[0], *flags, *arguments[1:])

    def run(text, inside=()):
        subprocess.run([*inside, ip, *text.split()], check=True)

    holder = start("namespace", "unshare", "--net", "sleep", "infinity")
    wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    far = "nsenter", f"--target={holder.pid}", "--net"
    run(f"link add name near type veth peer name far netns {holder.pid}")
    for device, address, inside in (("near", NEAR, ()), ("far", FAR, far)):
        run(f"address add {address}/24 dev {device}", inside)
        run(f"link set dev {device} up", inside)
        run("link set dev lo up", inside)
        baton(device, address, "decode", f"--name={device}", "--", *SMALL, inside=inside)
    baton("router", "127.0.0.1", "router", f"--worker={NEAR}:8100", f"--worker={FAR}:8100")
    router = RouterStub(grpc.insecure_channel("127.0.0.1:8001", [("grpc.enable_http_proxy", 0)]))

    def ready():
        view = router.GetCluster(router_pb2.GetClusterRequest(), wait_for_ready=True, timeout=60)
        return {each.id.split("-")[0]: each for each in view.workers if each.state == "ready"}

    def generate():
        request = pb.GenerateRequest(token_ids=prompt_of(100), sampling=SAMPLING)
        request.cache_salt = fresh_salt()
        return router.Generate(request, timeout=120)

    wait_for(lambda: len(ready()) == 2, START_SECONDS, "both workers")
    expected, far_id = [t for output in generate() for t in output.token_ids], ready()["far"].id
    decoys = []
    while next(stream := generate()).placement.decode_worker != far_id:
        decoys.append(stream)  # they load the near worker, until a request goes to the far one
        assert len(decoys) < 32
    for decoy in decoys:
        decoy.cancel()
    tokens = [token for _ in range(5) for token in next(stream).token_ids]
    # With its address gone the far side answers nothing, not even with a reset.
    run(f"address del {FAR}/24 dev far", far)
    rest = list(stream)
    assert tokens + [token for output in rest for token in output.token_ids] == expected
    (moved,) = (output.placement for output in rest if output.HasField("placement"))
    assert moved.decode_worker.startswith("near") and set(ready()) == {"near"}

    run(f"address add {FAR}/24 dev far", far)
    wait_for(lambda: "far" in ready(), 60, "the far worker's return")
    assert ready()["far"].id == far_id
    wait_for(lambda: not any(each.used_bytes or each.running for each in ready().values()))
    print("survived")


if __name__ == "__main__":
    with ExitStack() as stack:
        main(sys.argv[1], Path(sys.argv[2]), stack)
