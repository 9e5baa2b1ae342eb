"""Destroying a Transfer Engine while other Python threads run.

The binding's destructor holds the GIL, and over RDMA it waits for peers: 10 s on each device for a
dead peer's reads to drain, and up to a minute for a handshake with a frozen one. The binding lacks
the C++ method that does this work, so it is called through ctypes, which releases the GIL.
"""

import ctypes
from functools import partial
from typing import Any

from cluster_api.errors import UserError
from kv_transfer.mooncake.native import import_mooncake

_FREE_ENGINE = "_ZN8mooncake14TransferEngine10freeEngineEv"  # TransferEngine::freeEngine()


class EngineTeardown:
    """Shares ownership of a started binding's C++ engine, so that dropping the binding is quick.

    Drop the binding before `run`: its destructor still calls into the engine.
    """

    def __init__(self, binding: Any) -> None:
        """Raises UserError if this build of Mooncake cannot be torn down so."""
        try:
            free_engine = ctypes.CDLL(import_mooncake("engine").__file__)[_FREE_ENGINE]
            self._owner, address = binding.get_engine(), binding.get_engine_ptr()
        except AttributeError as error:
            raise UserError(
                f"this build of Mooncake cannot close an RDMA lane ({error}): install the one in "
                "baton-serve's cpu or cuda extra"
            ) from None
        self._free = partial(free_engine, ctypes.c_void_p(address))

    def run(self) -> None:
        """Returns once the engine's threads, queue pairs and memory registrations are gone."""
        self._free()
