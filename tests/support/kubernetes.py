"""A real etcd and kube-apiserver on this machine, with controllers on request. No kubelet."""

import json
import secrets
import ssl
import subprocess

import httpx
import yaml

from tests.support.cluster import HOST, free_port, wait_for
from tests.support.programs import REPOSITORY, program

CHART = REPOSITORY / "deploy" / "helm"
RECIPES = {path.stem: path for path in sorted((REPOSITORY / "deploy" / "recipes").glob("*.yaml"))}


def helm(*arguments):
    return subprocess.run([program("helm"), *map(str, arguments)], capture_output=True, text=True)


def render(recipe, *arguments):
    """The objects of the release `k3`, by kind and name."""
    values = ("-f", RECIPES[recipe]) if recipe else ()
    result = helm("template", "k3", CHART, "-n", "serving", *values, *arguments)
    assert result.returncode == 0, result.stderr
    return _by_name(result.stdout)


def _by_name(manifest):
    objects = filter(None, yaml.load_all(manifest, yaml.CSafeLoader))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


class ApiServer:
    """Use it in a `with` block. `http` and `kubeconfig` have every right."""

    def __init__(self, folder, host=HOST):
        self._host, self._controllers = host, []
        self.folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self.url, self._etcd_url = f"https://{host}:{self._port}", f"http://{HOST}:{free_port()}"
        self.authority = folder / "certificates" / "apiserver.crt"
        self._etcd = self._server = None

    def __enter__(self):
        peers = f"http://{HOST}:{free_port()}"
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        key = [program("openssl"), "genrsa", "-out", self.folder / "accounts.key", "2048"]
        subprocess.run(key, check=True, capture_output=True)
        try:
            self._etcd = self._run(
                "etcd",
                f"--data-dir={self.folder / 'etcd'}",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={peers}",
                f"--initial-advertise-peer-urls={peers}",
                f"--initial-cluster=default={peers}",
            )
            self.start()
        except BaseException:
            self.__exit__()
            raise
        self.kubeconfig = self.write_kubeconfig("admin", self._token)
        return self

    def __exit__(self, *_):
        for process in filter(None, (*self._controllers, self._server, self._etcd)):
            process.kill()
            process.wait()

    def start(self):
        self._server = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={self._host}",
            f"--advertise-address={self._host}",
            f"--secure-port={self._port}",
            f"--cert-dir={self.authority.parent}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            f"--service-account-key-file={self.folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self.folder / 'accounts.key'}",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=PodNodeSelector",
        )
        wait_for(self._is_ready, 120, "kube-apiserver")

    def start_controllers(self):
        """Not the ones that watch nodes, which would find that no kubelet answers."""
        shared = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        wanted = "deployment,replicaset,serviceaccount,persistentvolume-binder"
        self._controllers += [
            self._run("kube-scheduler", *shared),
            self._run("kube-controller-manager", *shared, f"--controllers={wanted}"),
        ]

    def release(self, namespace):
        """The objects of the installed release `k3`, its hooks included, by kind and name."""
        parts = (self.helm("get", part, "k3", "-n", namespace) for part in ("manifest", "hooks"))
        return _by_name("\n".join(part.stdout for part in parts))

    def kill(self):
        self._server.kill()
        self._server.wait()

    def client(self, token):
        trust = ssl.create_default_context(cafile=self.authority)
        headers = {"authorization": f"Bearer {token}"}
        return httpx.Client(
            base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=60
        )

    def create(self, path, body, **query):
        response = self.http.post(path, json=body, params={"fieldValidation": "Strict", **query})
        assert response.status_code == 201, response.text
        return response.json()

    def patch(self, path, changes):
        headers = {"content-type": "application/merge-patch+json"}
        self.http.patch(path, content=json.dumps(changes), headers=headers).raise_for_status()

    def helm(self, *arguments):
        return helm(*arguments, f"--kubeconfig={self.kubeconfig}")

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {}})["status"]["token"]

    def write_kubeconfig(self, name, token):
        server = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def _run(self, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            return subprocess.Popen([program(name), *arguments], stdout=log, stderr=log)

    def _is_ready(self):
        log = self.folder / "kube-apiserver.log"
        assert self._server.poll() is None, log.read_text()[-2000:]
        try:
            self.http = self.client(self._token)
            return self.http.get("/readyz").is_success
        except (OSError, httpx.HTTPError):
            return False
