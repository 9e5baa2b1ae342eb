"""Running the chart's pods under runc, as a kubelet would. Use it as root, `in_own_network`.

The image is this machine's Python and system libraries, and has no GPU driver. Each pod has its own
network, process and IPC namespaces, on a bridge that leads nowhere.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cluster_api.exits import end_with_parent
from tests.support.cluster import wait_for
from tests.support.pods import environment_of, expand, volume_files, write_files
from tests.support.programs import REPOSITORY, program, unavailable

NODE = "10.99.0.1"
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share", "/bin", "/lib", "/lib64", "/etc/ssl")
_PYTHON = (f"{sys.base_prefix}/bin", f"{sys.base_prefix}/lib", sys.prefix)
_IMAGE = (*_SYSTEM, "/etc/ld.so.cache", "/etc/alternatives", *_PYTHON)
_IMAGE_ENVIRONMENT = {
    "PATH": f"{sys.prefix}/bin:/usr/bin:/bin",
    "PYTHONPATH": str(REPOSITORY),
    "VLLM_NO_USAGE_STATS": "1",
}


def cuda_image(with_stub=True):
    """The folders and variables that give a pod the image's own build of Mooncake."""
    parts = (REPOSITORY / ".tools" / "image").resolve()
    if not (parts / "installed").exists():
        unavailable("Mooncake's CUDA wheel is not installed: run scripts/setup-test-tools")
    (stub,) = parts.glob("cuda/targets/*/lib/stubs")
    libraries = [parts / "cuda" / "lib", *parts.glob("debian/**/*-linux-gnu")]
    environment = {
        "PYTHONPATH": f"{parts / 'python'}:{REPOSITORY}",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    mounts = {parts: parts} | ({"/usr/local/cuda/lib64/stubs": stub} if with_stub else {})
    return {"mounts": mounts, "environment": environment}


class Node(ExitStack):
    """Use it in a `with` block. `addresses` maps the names that pods may look up to addresses."""

    def __init__(self, folder, addresses):
        super().__init__()
        self.folder, self._addresses = folder, addresses
        self.hosts = folder / "hosts"
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        self.hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        _ip("link add bridge0 type bridge", f"address add {NODE}/24 dev bridge0")
        _ip("link set bridge0 up")

    def run(self, objects, name, template, mounts=None, environment=None):
        """`mounts` and `environment` are added to the image's."""
        pod = Pod(self, name, self._addresses[name], template["spec"])
        self.callback(pod.remove)
        pod.start(objects, mounts or {}, environment or {})
        return pod


class Pod:
    def __init__(self, node, name, address, spec):
        self.name, self.address, self._node, self._spec = name, address, node, spec
        (self._container,) = spec["containers"]
        assert not spec.get("initContainers") and not spec.get("hostNetwork")
        self._id = f"{name}-{secrets.token_hex(4)}"
        self._bundle = node.folder / self._id
        self._runc = [program("runc"), f"--root={node.folder / 'runc'}"]
        self.log, self._sandbox, self.process = self._bundle / "log", None, None

    def start(self, objects, mounts, environment):
        (self._bundle / "rootfs" / "etc").mkdir(parents=True)
        (self._bundle / "rootfs/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        self._start_sandbox()
        self.update_volumes(objects)
        self.environment = environment_of(objects, self._container, self.name, self.address)
        command = expand([*self._container["command"], *self._container["args"]], self.environment)
        namespaces = {"network": "net", "ipc": "ipc", "pid": "pid_for_children"}
        if not self._spec.get("shareProcessNamespace"):
            del namespaces["pid"]
        shared = [
            {"type": kind, "path": f"/proc/{self._sandbox.pid}/ns/{file}"}
            for kind, file in namespaces.items()
        ]
        own = [{"type": kind} for kind in ("mount", "uts", "pid") if kind not in namespaces]
        config = {
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": {
                "path": "rootfs",
                "readonly": self._container["securityContext"]["readOnlyRootFilesystem"],
            },
            "process": self._process(command, _IMAGE_ENVIRONMENT | environment | self.environment),
            # Outer folders first, or a volume at /tmp would hide a checkout under /tmp.
            "mounts": sorted(
                [*self._image_mounts(mounts), *self._volume_mounts()],
                key=lambda mount: len(Path(mount["destination"]).parts),
            ),
            "linux": {"namespaces": [*shared, *own]},
        }
        (self._bundle / "config.json").write_text(json.dumps(config))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._runc, "run", f"--bundle={self._bundle}", self._id],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def remove(self):
        subprocess.run([*self._runc, "delete", "--force", self._id], capture_output=True)
        for process in filter(None, (self.process, self._sandbox)):
            process.kill()
            process.wait()

    def execute(self, *command):
        """In its container, with the same user and environment."""
        run = [*self._runc, "exec", self._id, *command]
        return subprocess.run(run, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def update_volumes(self, objects):
        for volume in self._spec.get("volumes", ()):
            if "emptyDir" not in volume:
                write_files(self.volume(volume["name"]), volume_files(objects, volume))

    def terminate(self):
        subprocess.run([*self._runc, "kill", self._id, "TERM"], check=True)

    def wait(self):
        """Its exit status, within its grace period."""
        return self.process.wait(self._spec["terminationGracePeriodSeconds"])

    def assert_running(self):
        assert self.process.poll() is None, f"{self.name}: {self.log.read_text()[-3000:]}"

    def passes(self, *kinds):
        """Whether it passes each of these probes that it has. It must still be running."""
        self.assert_running()
        with suppress(OSError, httpx.HTTPError, grpc.RpcError):
            return all(self._probe(self._container[k]) for k in kinds if k in self._container)
        return False

    def _probe(self, probe):
        (kind,) = probe.keys() & {"httpGet", "tcpSocket", "grpc"}
        ports = {one["name"]: one["containerPort"] for one in self._container["ports"]}
        port = ports.get(probe[kind]["port"], probe[kind]["port"])
        target, seconds = f"{self.address}:{port}", probe.get("timeoutSeconds", 1)
        if kind == "tcpSocket":
            socket.create_connection((self.address, port), seconds).close()
            return True
        if kind == "httpGet":
            url = f"{probe[kind].get('scheme', 'http')}://{target}{probe[kind]['path']}"
            return httpx.get(url, timeout=seconds, trust_env=False, verify=False).is_success
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = check(health_pb2.HealthCheckRequest(), seconds)
            return answer.status == health_pb2.HealthCheckResponse.SERVING

    def _start_sandbox(self):
        """It holds the pod's namespaces, and takes the pod along if the test dies."""
        command = ["unshare", "--net", "--ipc", "--pid", "--kill-child", "sleep", "infinity"]
        self._sandbox = subprocess.Popen(command, preexec_fn=end_with_parent)
        pid = self._sandbox.pid
        children = Path(f"/proc/{pid}/ns/pid_for_children")
        wait_for(lambda: children.exists() and not children.samefile("/proc/self/ns/pid"))
        _ip(f"link add pod{pid} type veth peer name eth0 netns {pid}")
        _ip(f"link set pod{pid} master bridge0 up")
        inside = ["nsenter", f"--target={pid}", "--net"]
        address = f"address add {self.address}/24 dev eth0"
        _ip(address, "link set eth0 up", "link set lo up", inside=inside)

    def _process(self, command, environment):
        pod, own = self._spec["securityContext"], self._container["securityContext"]
        assert own["capabilities"]["drop"] == ["ALL"]
        capabilities = [f"CAP_{name}" for name in own["capabilities"].get("add", ())]
        return {
            "args": command,
            "env": [f"{name}={value}" for name, value in environment.items()],
            "cwd": "/",
            "user": {"uid": pod.get("runAsUser", 0), "gid": pod.get("runAsGroup", 0)},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": not own["allowPrivilegeEscalation"],
        }

    def _image_mounts(self, extra):
        yield _mount("/proc", "proc")
        yield _mount("/dev", "tmpfs", "mode=755")
        yield _mount("/dev/shm", "tmpfs", "mode=1777", "size=64m")
        yield _mount("/sys", "sysfs", "ro")
        same = {path: path for path in (*_IMAGE, REPOSITORY) if os.path.exists(path)}
        # A link such as .venv may lead out of the repository.
        same |= {os.path.realpath(sys.prefix): sys.prefix}
        for target, source in (same | {"/etc/hosts": self._node.hosts} | extra).items():
            yield _bind(source, target, is_read_only=True)

    def _volume_mounts(self):
        volumes = {one["name"]: one for one in self._spec.get("volumes", ())}
        for mount in self._container.get("volumeMounts", ()):
            volume, target = volumes[mount["name"]], mount["mountPath"]
            if volume.get("emptyDir", {}).get("medium") == "Memory":
                size = volume["emptyDir"]["sizeLimit"].removesuffix("i")
                yield _mount(target, "tmpfs", "mode=1777", f"size={size}")
                continue
            folder = self.volume(volume["name"])
            if "emptyDir" in volume:
                folder.mkdir()
                folder.chmod(0o777)
            yield _bind(folder, target, mount.get("readOnly", False))

    def volume(self, name):
        """Its folder on the node."""
        return self._bundle / f"volume-{name}"


def _mount(target, kind, *options):
    return {"destination": target, "type": kind, "source": kind, "options": ["nosuid", *options]}


def _bind(source, target, is_read_only):
    options = ["bind", "ro" if is_read_only else "rw"]
    return {"destination": str(target), "source": os.path.realpath(source), "options": options}


def _ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, program("ip"), *command.split()], check=True)
