"""Testing the fabric: a real handoff between each pair of workers that may exchange snapshots."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence

from cluster_api.keys import pack_tokens
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import FabricLink
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Export, PullResult
from router.request.attempts import RequestAttempts
from router.scheduling.types import Plan
from router.workers.fleet import Fleet, WorkerHandle

_PROMPT_TOKENS = 512
_TRANSFER_SECONDS = 60.0

Pair = tuple[WorkerHandle, WorkerHandle]


async def check_fabric(fleet: Fleet, is_wanted: Callable[[WorkerHandle], bool]) -> list[FabricLink]:
    """Of the pairs with a wanted worker at either end, in both directions."""
    links: list[FabricLink] = []
    for pairs in _rounds(fleet.serving()):
        wanted = [pair for pair in pairs if any(map(is_wanted, pair))]
        links += await asyncio.gather(*(_check_link(fleet, *pair) for pair in wanted))
    return sorted(links, key=lambda link: (link.source, link.receiver))


def _rounds(workers: Sequence[WorkerHandle]) -> Iterator[list[Pair]]:
    """In a round, a worker sends once and receives once, so no two transfers share a link's end."""
    groups: dict[str, list[WorkerHandle]] = {}
    for worker in workers:
        groups.setdefault(worker.group, []).append(worker)
    for members in groups.values():
        for shift in range(1, len(members)):
            yield list(zip(members, members[shift:] + members[:shift], strict=True))


async def _check_link(fleet: Fleet, source: WorkerHandle, receiver: WorkerHandle) -> FabricLink:
    """The second transfer is the one that is timed, since the first opens connections."""
    link = FabricLink(source=source.id, receiver=receiver.id, transport=receiver.hello.transport)
    if source.hello.transport != link.transport:
        link.error = f"the source uses {source.hello.transport}"
        return link
    result = await _TestHandoff(fleet, source, receiver).run()
    if not result.error:
        result = await _TestHandoff(fleet, source, receiver).run()
    link.error, link.moved_bytes, link.seconds = result.error, result.moved_bytes, result.seconds
    return link


class _TestHandoff:
    """Owns the two attempts of one handoff, until its pull has ended. Nothing is parked."""

    def __init__(self, fleet: Fleet, source: WorkerHandle, receiver: WorkerHandle) -> None:
        self._fleet, self._source, self._receiver = fleet, source, receiver
        self._attempts = RequestAttempts(self, fleet, is_probe=True)
        self._result: asyncio.Future[PullResult] = asyncio.get_running_loop().create_future()

    async def run(self) -> PullResult:
        ends = self._source, self._receiver
        if gone := [end.id for end in ends if self._fleet.workers.get(end.id) is not end]:
            return PullResult(error=f"{gone[0]} has left")
        length = min(_PROMPT_TOKENS, *(end.hello.max_tokens // 2 for end in ends))
        request = pb.GenerateRequest(
            packed_token_ids=pack_tokens([1 + position % 100 for position in range(length)]),
            cache_salt=secrets.token_hex(16),
            sampling=pb.Sampling(temperature=0, max_tokens=1),
        )
        plan = Plan(self._receiver.id, self._source.id, None, 0, "a test of the fabric")
        self._attempts.submit_plan(plan, request, may_give_up=False)
        try:
            return await asyncio.wait_for(self._result, _TRANSFER_SECONDS)
        except TimeoutError:
            return PullResult(error=f"it did not end in {_TRANSFER_SECONDS:g} s")
        finally:
            self._attempts.abort_all()

    def on_offer(self, offer: Offer) -> None:
        self._attempts.forward_offer(offer)

    def on_wanted_rows(self, wanted: Export) -> None:
        self._attempts.forward_wanted_rows(wanted)

    def on_pull(self, result: PullResult) -> None:
        self._end(result)

    def on_output(self, output: pb.Output) -> None:
        if output.finish == pb.FINISH_ERROR:
            self._end(PullResult(error=output.error.message))

    def on_worker_lost(self, worker: WorkerHandle) -> None:
        self._end(PullResult(error=f"{worker.id} was lost"))

    def on_token(self, attempt_id: str, token_id: int) -> None:
        """The pull has ended before any token."""

    def on_worker_draining(self, worker: WorkerHandle) -> None:
        """The drain waits for this handoff."""

    def _end(self, result: PullResult) -> None:
        self._attempts.abort_all()
        if not self._result.done():
            self._result.set_result(result)
