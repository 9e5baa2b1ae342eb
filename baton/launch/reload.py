"""Passing a launcher's new settings to the children that use them."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from baton.launch.local import children_config, write_config
from baton.launch.process import ChildProcess
from cluster_api.config import Config, load_config
from cluster_api.reload import with_live_settings


def reload_children(children: Sequence[ChildProcess], folder: Path, config: Config) -> None:
    """Through the file that they read, so that one which restarts also gets them."""
    planned = load_config(children_config(folder), environment={})
    write_config(with_live_settings(planned, config), folder)
    for child in children:
        if child.name in ("router", "gateway") and child.process and not child.has_exited:
            with suppress(ProcessLookupError, FileNotFoundError):
                if _catches_hangups(child.process.pid):
                    os.kill(child.process.pid, signal.SIGHUP)  # not its group, which has helpers


def _catches_hangups(pid: int) -> bool:
    """Until it does, the signal would kill it, and it has yet to read the file."""
    mask = Path(f"/proc/{pid}/status").read_text().partition("\nSigCgt:")[2].split()[0]
    return bool(int(mask, 16) >> (signal.SIGHUP - 1) & 1)
