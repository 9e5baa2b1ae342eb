from typing import Annotated

from pydantic import Field, PositiveInt

from cluster_api.config.section import Bytes, Seconds, Section


class HostCacheConfig(Section):
    memory_bytes: Annotated[Bytes, Field(ge=0)] | None = None
    """Each rank's host tier. 0 turns it off.

    By default a rank's share of a third of the machine's or the container's memory, up to four
    times its cache on a GPU, and up to 256 MiB on a CPU.
    """
    prefill_bytes: Annotated[Bytes, Field(ge=0)] | None = None
    """In place of `memory_bytes`, for workers that start in the prefill role."""
    decode_bytes: Annotated[Bytes, Field(ge=0)] | None = None
    """In place of `memory_bytes`, for workers that start in the decode role."""
    ranks_per_machine: PositiveInt | None = None
    """The ranks that share that third. `baton up` counts them. By default, one for each GPU."""
    ahead_share: float = Field(default=0.35, gt=0, le=1)
    """With a full tier, this share of the cache is still kept empty or copied, ready to give up."""
    half_life_seconds: Seconds = 20.0
    """In the tier, the worth of an idle session's snapshots halves in this time."""
    direct_reads: bool | None = None
    """Whether peers read from the tier itself, or else the holder reloads a snapshot for them.

    By default over `tcp` only: `rdma` then registers the whole tier at the start, which takes
    locked memory and time. `nvlink_intra` cannot reach host memory.
    """

    def is_direct(self, protocol: str) -> bool:
        is_wanted = protocol == "tcp" if self.direct_reads is None else self.direct_reads
        return is_wanted and protocol != "nvlink_intra"

    def for_role(self, role: str) -> "HostCacheConfig":
        own = self.prefill_bytes if role == "prefill" else self.decode_bytes
        return self if own is None else self.model_copy(update={"memory_bytes": own})
