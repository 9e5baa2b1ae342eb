"""Engines that start side by side would all compile the same Triton kernels, on too few cores."""

import tempfile
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from k3_cpu.plugin import has_gpu


def compile_each_kernel_once():
    """The others wait, and then find it in Triton's cache."""
    if has_gpu():
        from triton.backends.nvidia import driver
        from triton.runtime.jit import JITFunction

        _take_turns(JITFunction, "_do_compile", lambda jit, key, *_, **__: f"{jit.__name__}{key}")
        _take_turns(driver, "compile_module_from_src", lambda src, **_: src)


def _take_turns(owner, name, identify):
    def locked(*args, **kwargs):
        digest = sha256(identify(*args, **kwargs).encode()).hexdigest()[:3]
        with FileLock(Path(tempfile.gettempdir(), f"baton-{name}-{digest}.lock")):
            return original(*args, **kwargs)

    if original := getattr(owner, name, None):  # Triton's releases differ
        setattr(owner, name, locked)
