"""What steps and transfers cost in seconds, learnt from the workers' reports."""

from router.cost.model import Speed
from router.cost.model import TransferCost as Link

__all__ = ["Link", "Speed"]  # as version 0.1 had them: see `router.compat`
