"""Nodes that exist only in the API server, for the real scheduler to fill."""

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
CPU_NODE = {"cpu": "16", "memory": "32Gi"}
GPU_NODE = {"cpu": "192", "memory": "2Ti", "nvidia.com/gpu": "8", "rdma/ib": "8"}


def make_site(server, namespace, num_gpu_nodes):
    """A namespace with nodes of its own: one without GPUs, and tainted ones with GPUs and RDMA."""
    only_its_own = {"scheduler.alpha.kubernetes.io/node-selector": f"site={namespace}"}
    server.create(
        "/api/v1/namespaces", {"metadata": {"name": namespace, "annotations": only_its_own}}
    )
    _add_node(server, namespace, "cpu", CPU_NODE, [])
    for index in range(num_gpu_nodes):
        _add_node(server, namespace, f"gpu{index}", GPU_NODE, [GPU_TAINT])
    volume = {
        "capacity": {"storage": "2Ti"},
        "accessModes": ["ReadWriteMany"],
        "nfs": {"server": "storage.invalid", "path": "/"},
    }
    server.create("/api/v1/persistentvolumes", {"metadata": {"name": namespace}, "spec": volume})


def _add_node(server, site, name, resources, taints):
    name, resources = f"{site}-{name}", resources | {"pods": "110"}
    node = {
        "metadata": {"name": name, "labels": {"site": site, "kubernetes.io/hostname": name}},
        "status": {"capacity": resources, "allocatable": resources},
    }
    server.create("/api/v1/nodes", node)
    # This replaces the taint that every new node has until its kubelet reports.
    server.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})
