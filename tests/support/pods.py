"""Reading the chart's pods as a kubelet would."""

import base64
import re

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
    """By name, the contents of a ConfigMap's, a Secret's or an empty volume."""
    if source := volume.get("configMap"):
        return {k: v.encode() for k, v in objects["ConfigMap", source["name"]]["data"].items()}
    if source := volume.get("secret"):
        data = objects["Secret", source["secretName"]]["data"]
        paths = {one["key"]: one["path"] for one in source.get("items", ())} or {k: k for k in data}
        return {
            path: base64.b64decode(data[key])
            for key, path in paths.items()
            if key in data or not source.get("optional")
        }
    assert "emptyDir" in volume
    return {}


def resolve_pod(objects, template, folder, injected=GROUP):
    """The arguments and environment of its container, with its ConfigMap written to `folder`."""
    (container,) = template["spec"]["containers"]
    name = container["name"]
    environment = injected | environment_of(objects, container, f"{name}-pod", "10.99.0.9")
    (mount,) = (one for one in container["volumeMounts"] if one["name"] == "config")
    (volume,) = (one for one in template["spec"]["volumes"] if one["name"] == "config")
    file_name = environment["BATON_CONFIG"].removeprefix(mount["mountPath"] + "/")
    path = folder / f"{name}.yaml"
    path.write_bytes(volume_files(objects, volume)[file_name])
    return expand(container["args"], environment), environment | {"BATON_CONFIG": str(path)}
