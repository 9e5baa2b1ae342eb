"""What a request does about pulls that its decode workers gave up, and attempts declined."""

from router.scheduling.types import Plan

# After this many, a decode worker computes the prompt however long it is: there is no other way.
MAX_FAILED_PULLS = 3


class FailedPulls:
    """Counts them for one request. Called only by its `RequestLifecycle`.

    After the first, the request is placed freely, which as a rule pulls the same snapshot again.
    After each later one, it also keeps away from both ends of that pull.
    """

    def __init__(self) -> None:
        self._count, self._num_declined, self._ends = 0, 0, frozenset[str]()
        self.avoided = frozenset[str]()

    @property
    def may_give_up(self) -> bool:
        return self._count + self._num_declined < MAX_FAILED_PULLS

    def on_plan(self, plan: Plan) -> None:
        source = plan.prefill or (plan.source.holder if plan.source else "")
        self._ends = frozenset({source, plan.decode})

    def on_declined(self) -> None:
        """No worker is at fault, but the request must not go round forever."""
        self._num_declined += 1

    def on_given_up(self) -> None:
        self._count += 1
        if self._count > 1:
            self.avoided |= self._ends
