"""Loading Mooncake's wheel, which leaves some shared libraries to the system."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from cluster_api.errors import UserError

# Where `make setup` unpacks the libraries that it has no right to install.
PRIVATE_LIBRARIES = Path(sys.prefix) / "lib" / "baton-system"


def import_mooncake(module: str) -> ModuleType:
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    os.environ.setdefault("GLOG_minloglevel", "2")
    _load_private_libraries()
    try:
        return _import_with_or_without_driver(f"mooncake.{module}")
    except ModuleNotFoundError:
        raise UserError("Mooncake is missing: install baton-serve's cpu or cuda extra") from None
    except ImportError as error:
        raise UserError(
            f"Mooncake needs a missing library ({error}): run `make setup`, or install "
            "libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
        ) from None


def tcp_environment() -> dict[str, str]:
    """Mooncake's settings for TCP. A variable that is already set keeps its value."""
    defaults = {
        "MC_FORCE_TCP": "1",
        # Each slice of GPU memory costs a copy to the host; Mooncake's own size is 64 KiB.
        "MC_TCP_SLICE_SIZE": str(4 << 20),
        # Its one thread would serve every peer's reads, copies included.
        "MC_NUM_TCP_IO_THREADS": str(min(8, max(1, len(os.sched_getaffinity(0)) // 2))),
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _import_with_or_without_driver(name: str) -> ModuleType:
    """The CUDA wheel links the driver, which a machine that only lends host memory need not have.

    The toolkit's stub answers every call with an error, and Mooncake then sees no GPU.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if "libcuda.so.1" not in str(error):
            raise
    stub = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", "stubs", "libcuda.so")
    try:
        ctypes.CDLL(str(stub))
    except OSError:
        raise UserError(
            f"Mooncake's CUDA build needs NVIDIA's driver, or else its stub at {stub}: "
            "install cuda-driver-dev, or baton-serve's cpu extra"
        ) from None
    return importlib.import_module(name)


def _load_private_libraries() -> None:
    """They need each other, so try until no more will load."""
    pending = set(PRIVATE_LIBRARIES.glob("*.so*"))
    for _ in range(len(pending)):
        for library in list(pending):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library))
                pending.remove(library)
