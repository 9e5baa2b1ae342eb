"""Handing vLLM's Ray executor the placement group that the launcher reserved."""

from vllm.config import VllmConfig

from cluster_api.config.ray import RayConfig


def join_placement_group(config: RayConfig, vllm_config: VllmConfig) -> None:
    """vLLM finds the group by itself only inside an actor, and this is an actor's child."""
    if config.placement_group is None:
        return
    import ray

    ray.init(
        address=config.address,
        namespace=config.namespace,
        runtime_env={"worker_process_setup_hook": "cluster_api.ray_node.advertise_node"},
    )
    vllm_config.parallel_config.placement_group = ray.util.get_placement_group(
        config.placement_group
    )
