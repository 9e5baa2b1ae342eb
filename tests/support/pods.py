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


def resolve_pod(objects, template, folder, address="10.99.0.9", injected=GROUP):
    """The arguments and environment of its container, with its ConfigMap written to `folder`."""
    (container,) = template["spec"]["containers"]
    fields = {"metadata.name": f"{container['name']}-pod", "status.podIP": address}
    environment = dict(injected)
    for variable in container["env"]:
        name, source = variable["name"], variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            data = objects["Secret", reference["name"]]["data"]
            if reference["key"] in data or not reference["optional"]:
                environment[name] = base64.b64decode(data[reference["key"]]).decode()
        else:
            environment[name] = (
                fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
            )
    (mount,) = (one for one in container["volumeMounts"] if one["name"] == "config")
    (volume,) = (one for one in template["spec"]["volumes"] if one["name"] == "config")
    file_name = environment["BATON_CONFIG"].removeprefix(mount["mountPath"] + "/")
    path = folder / f"{container['name']}.yaml"
    path.write_text(objects["ConfigMap", volume["configMap"]["name"]]["data"][file_name])
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], a) for a in container["args"]]
    return arguments, environment | {"BATON_CONFIG": str(path)}
