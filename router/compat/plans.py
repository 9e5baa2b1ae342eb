from router.scheduling.types import PlacementRequest as Need
from router.scheduling.types import Plan, Source, WorkerView

__all__ = ["Need", "Plan", "Source", "WorkerView"]
