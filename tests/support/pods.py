"""Reading the chart's pods as a kubelet would."""

import base64
import os
import re
import time
from collections import ChainMap

GROUP = {"LWS_WORKER_INDEX": "0", "LWS_LEADER_ADDRESS": "leader"}


def pod_templates(workload):
    """A LeaderWorkerSet's leader comes first."""
    if workload["kind"] == "Deployment":
        return [workload["spec"]["template"]]
    group = workload["spec"]["leaderWorkerTemplate"]
    return [group[name] for name in ("leaderTemplate", "workerTemplate") if name in group]


def workloads(objects):
    """By component."""
    return {
        one["metadata"]["labels"]["app.kubernetes.io/component"]: one
        for (kind, _), one in objects.items()
        if kind in ("Deployment", "LeaderWorkerSet")
    }


def environment_of(objects, container, pod_name, address):
    fields, environment = {"metadata.name": pod_name, "status.podIP": address}, {}
    for variable in container["env"]:
        name, source = variable["name"], variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            data = objects["Secret", reference["name"]]["data"]
            if reference["key"] in data or not reference.get("optional"):
                environment[name] = base64.b64decode(data[reference["key"]]).decode()
        else:
            environment[name] = (
                fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
            )
    return environment


def expand(arguments, environment):
    return [re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], one) for one in arguments]


def volume_files(objects, volume):
    """By name, the contents of a volume of ConfigMaps or Secrets."""
    if source := volume.get("configMap"):
        return {k: v.encode() for k, v in objects["ConfigMap", source["name"]]["data"].items()}
    if sources := volume.get("projected", {}).get("sources"):
        return dict(ChainMap(*(volume_files(objects, one) for one in sources)))
    source = volume["secret"]
    data = objects["Secret", source.get("secretName") or source["name"]]["data"]
    paths = {one["key"]: one["path"] for one in source.get("items", ())} or {k: k for k in data}
    return {
        path: base64.b64decode(data[key])
        for key, path in paths.items()
        if key in data or not source.get("optional")
    }


def write_files(folder, files):
    """As the kubelet does: each is a link into `..data`, which is swapped in one step."""
    version = folder / f"..{time.time_ns()}"
    version.mkdir(parents=True)
    for name, data in files.items():
        (version / name).write_bytes(data)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").rename(folder / "..data")
    for name in files.keys() - set(os.listdir(folder)):
        (folder / name).symlink_to(f"..data/{name}")


def resolve_pod(objects, template, folder, injected=GROUP):
    """The arguments and environment of its container, with its settings and keys under `folder`."""
    (container,) = template["spec"]["containers"]
    name = container["name"]
    environment = injected | environment_of(objects, container, f"{name}-pod", "10.99.0.9")
    volumes = {one["name"]: one for one in template["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        if mount["name"] in ("config", "keys"):
            here = folder / f"{name}-{mount['name']}"
            write_files(here, volume_files(objects, volumes[mount["name"]]))
            inside = re.compile(f"^{mount['mountPath']}(?=/|$)")
            environment = {key: inside.sub(str(here), text) for key, text in environment.items()}
    return expand(container["args"], environment), environment
