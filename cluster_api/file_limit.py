"""The limit on open files, which every connection counts against."""

import resource

_WANTED = 1 << 20


def raise_file_limit() -> None:
    """As far as this process may. Shells and systemd leave it at 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))
