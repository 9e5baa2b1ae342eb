"""What one worker reserves in its placement group."""

from dataclasses import dataclass

from baton.launch.topology import Topology
from cluster_api.config.ray import RayConfig
from cluster_api.errors import UserError

Resources = dict[str, float]


@dataclass(frozen=True)
class Reservation:
    bundles: list[Resources]
    engines: list[range]
    """For each data-parallel rank, its bundles. Its actor runs in the first."""
    uses_ray_executor: bool


def plan_reservation(
    config: RayConfig, role: str, topology: Topology, most_gpus_on_a_node: float
) -> Reservation:
    """An engine that fits one node takes one bundle. A larger one takes one for each rank."""
    if topology.nnodes > 1 or topology.data_parallel_rank is not None:
        raise UserError("Ray chooses the nodes: leave out --nnodes and --data-parallel-rank")
    has_gpus = most_gpus_on_a_node > 0 if config.gpus_per_rank is None else config.gpus_per_rank
    rank = {"CPU": config.cpus_per_rank, **getattr(config, f"{role}_resources")}
    rank |= {"GPU": 1} if has_gpus else {}
    width, num_engines = topology.ranks_per_engine, topology.data_parallel_size
    is_too_wide = bool(has_gpus) and 0 < most_gpus_on_a_node < width
    if not (is_too_wide or topology.distributed_executor_backend == "ray"):
        bundle = {name: amount * width for name, amount in rank.items()}
        engines = [range(index, index + 1) for index in range(num_engines)]
        return Reservation([bundle] * num_engines, engines, uses_ray_executor=False)
    if not has_gpus:
        raise UserError("vLLM's Ray executor needs GPUs, and this Ray cluster has none")
    engines = [range(index * width, (index + 1) * width) for index in range(num_engines)]
    return Reservation([rank] * (width * num_engines), engines, uses_ray_executor=True)
