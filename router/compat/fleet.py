from router.workers.fleet import Fleet
from router.workers.fleet import WorkerHandle as Worker

__all__ = ["Fleet", "Worker"]
