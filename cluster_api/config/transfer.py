from typing import Literal

from pydantic import ByteSize, Field, PositiveInt

from cluster_api.config.section import Bytes, Seconds, Section


class TransferConfig(Section):
    protocol: Literal["tcp", "rdma", "nvlink_intra"] = "tcp"
    """Mooncake's transport. `nvlink_intra` is for GPU workers on one host."""
    devices: str = ""
    """RDMA devices, separated by commas. By default, all."""
    lease_seconds: Seconds = 30.0
    """How long an offered snapshot stays pinned if nobody releases it."""
    timeout_seconds: Seconds = 4.0
    """A read that takes longer fails its pull, and the tokens are computed instead."""
    lanes: PositiveInt = 2
    """Reads that each rank runs at once, each on a connection of its own."""
    window_bytes: Bytes = Field(default=ByteSize(8 << 20), ge=1 << 16)
    """The size of one read, and of the staging buffer that receives it."""
    quarantine_bytes: Bytes = ByteSize(256 << 20)
    """The most staging memory that a rank sets aside after failed reads."""
