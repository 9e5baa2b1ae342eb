"""How one worker is spread over ranks and nodes, read from its vLLM flags without loading vLLM."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from cluster_api.config import Config
from cluster_api.errors import UserError


@dataclass(frozen=True)
class Topology:
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_rank: int | None = None
    data_parallel_address: str | None = None
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    distributed_executor_backend: str | None = None
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    device_ids: str | None = None

    @property
    def ranks_per_engine(self) -> int:
        """Context parallelism adds none: it spreads rows over the tensor-parallel ranks."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def is_group(self) -> bool:
        """Whether the flags name several data-parallel ranks, each of which needs a process."""
        return self.data_parallel_size > 1 and self.data_parallel_rank is None

    @property
    def is_follower(self) -> bool:
        """Whether this node only runs ranks for an engine on another."""
        return self.data_parallel_size == 1 and self.node_rank > 0

    @property
    def local_engines(self) -> range:
        """The data-parallel ranks that this node serves."""
        count = self.data_parallel_size // self.nnodes if self.is_group else 1
        return range(self.node_rank * count, (self.node_rank + 1) * count)


def worker_flags(config: Config, role: str, given: Sequence[str]) -> list[str]:
    return [*config.vllm_args, *getattr(config, role).vllm_args, *given]


def read_topology(flags: Sequence[str]) -> Topology:
    """The last of a repeated flag counts, as in vLLM. Raises UserError."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--tensor-parallel-size", "-tp", type=int)
    parser.add_argument("--pipeline-parallel-size", "-pp", type=int)
    parser.add_argument("--decode-context-parallel-size", "-dcp", type=int)
    parser.add_argument("--data-parallel-size", "-dp", type=int)
    parser.add_argument("--data-parallel-rank", "-dpn", type=int)
    parser.add_argument("--data-parallel-address", "-dpa")
    parser.add_argument("--nnodes", "-n", type=int)
    parser.add_argument("--node-rank", "-r", type=int)
    parser.add_argument("--master-addr")
    parser.add_argument("--distributed-executor-backend")
    parser.add_argument("--device-ids")
    try:
        found = Topology(**vars(parser.parse_known_args([_dashed(flag) for flag in flags])[0]))
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    sizes = [size for name, size in vars(found).items() if name.endswith("_parallel_size")]
    if min(*sizes, found.nnodes) < 1:
        raise UserError("--nnodes and the parallel sizes start at 1")
    if found.tensor_parallel_size % found.decode_context_parallel_size:
        raise UserError("--decode-context-parallel-size must divide --tensor-parallel-size")
    if not 0 <= found.node_rank < found.nnodes:
        raise UserError(f"--node-rank must be from 0 to {found.nnodes - 1}")
    if found.data_parallel_size > 1 and found.data_parallel_size % found.nnodes:
        raise UserError("--data-parallel-size must be a multiple of --nnodes")
    if found.nnodes > 1 and not (found.master_addr or found.data_parallel_address):
        raise UserError("--nnodes needs --master-addr, the address of node 0")
    return found


def _dashed(flag: str) -> str:
    name, separator, value = flag.partition("=")
    return name.replace("_", "-") + separator + value if name.startswith("--") else flag
