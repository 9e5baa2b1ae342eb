from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, PositiveInt

from cluster_api.config.section import Address, Bytes, Seconds, Section


class PoolConfig(Section):
    enabled: bool = True
    """Whether `baton up` starts a store, and whether workers use the one at `address`."""
    address: Address | None = None
    """The store's master. Workers have no pool without it; `baton up` then starts its own."""
    port: Annotated[int, Field(ge=1, le=65534)] = 8200
    """The port of `baton store`. Its key listing and metrics take the next one, over HTTP."""
    directory_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port of the pool's directory, on the master's host. By default, the master's plus 2."""
    memory_bytes: Bytes = ByteSize(512 << 20)
    """The memory that one `baton store` lends to the pool. With 0 it runs only the master."""
    ssd_path: Path | None = None
    """A folder to which `baton store` copies entries, to outlast its memory and restarts."""
    ssd_bytes: Bytes = Field(default=ByteSize(100 << 30), ge=16 << 20)
    """The most that `baton store` keeps in `ssd_path`."""
    min_tokens: PositiveInt = 64
    """Shorter snapshots are not written: computing them again is cheaper."""
    idle_seconds: float = Field(default=2.0, ge=0, allow_inf_nan=False)
    """The least time without a session's next turn before its state is written."""
    window_bytes: Bytes = Field(default=ByteSize(16 << 20), ge=1 << 16)
    """The most that one call moves, or else one object. Each lane has a buffer of this size."""
    num_read_lanes: Annotated[int, Field(ge=1, le=64)] | None = None
    """The windows that one rank reads at once, of which half may be arriving.

    By default half the cores, from 2 to 8.
    """
    timeout_seconds: Seconds = 4.0
    """After a call this slow, a worker does without the pool until it answers again."""
    list_seconds: Seconds = 5.0
    """How often the directory checks on the store, and tells workers what has changed."""

    @property
    def is_used(self) -> bool:
        return self.enabled and self.address is not None
