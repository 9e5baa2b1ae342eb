"""What the machine gives this process."""

from pathlib import Path


def memory_limit_bytes() -> int | None:
    """The container's limit, if there is one."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup") / name
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            return int(limit)
    return None
