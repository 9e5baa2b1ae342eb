"""The public gRPC service: where each turn runs, and the lifecycle of its request."""

from pathlib import Path

# So that `router.plans` and the other import paths of version 0.1 are found in `compat/`.
__path__.append(str(Path(__file__).with_name("compat")))
