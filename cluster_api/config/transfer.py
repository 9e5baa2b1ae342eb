import os
from typing import Any, Literal

from pydantic import ByteSize, Field, PositiveInt, model_validator

from cluster_api.config.section import Bytes, Seconds, Section


class TransferConfig(Section):
    protocol: Literal["tcp", "rdma", "nvlink_intra"] = "tcp"
    """Mooncake's transport. `nvlink_intra` is for GPU workers on one host.

    Unless it is set, `baton up` takes `nvlink_intra` where its GPUs can read each other's memory.
    """
    devices: str = ""
    """RDMA devices, separated by commas. By default, all."""
    nearest_devices: bool = True
    """Of those, each rank uses only the ones nearest to its GPU.

    Turn it off if the fabric's rails cannot reach each other.
    """
    lease_seconds: Seconds = 30.0
    """How long an offered snapshot stays pinned once its router stops renewing the lease."""
    timeout_seconds: Seconds = 4.0
    """A read that takes longer fails its pull. Over RDMA the default is 8."""
    lanes: PositiveInt | None = None
    """Reads that each rank runs at once, each on a connection of its own.

    One more lane is kept for a peer that has none. By default 4, or 2 on a machine of under 8
    cores.
    """
    window_bytes: Bytes | None = Field(default=None, ge=1 << 16)
    """The size of one read, and of the staging buffer that receives it.

    By default 8 MiB over TCP, and 64 MiB otherwise.
    """
    share_reads: bool = True
    """Ranks on one machine that need the same bytes each read a share, and pass it to the others.

    This takes two windows of host memory for each rank.
    """
    quarantine_bytes: Bytes = ByteSize(512 << 20)
    """The most staging memory that a rank sets aside after failed reads.

    One peer's reads may fill half of it.
    """

    @model_validator(mode="before")
    @classmethod
    def _fit_timeout_to_rdma(cls, given: Any) -> Any:
        """Mooncake needs 5 s or more to give up a dead peer's queue pair."""
        is_rdma = isinstance(given, dict) and given.get("protocol") == "rdma"
        return {"timeout_seconds": 8.0, **given} if is_rdma else given

    @property
    def num_lanes(self) -> int:
        return self.lanes or (4 if len(os.sched_getaffinity(0)) >= 8 else 2)

    @property
    def read_bytes(self) -> int:
        """Over TCP, small reads share out better. On a fast link, each read's check costs most."""
        return self.window_bytes or (8 << 20 if self.protocol == "tcp" else 64 << 20)
