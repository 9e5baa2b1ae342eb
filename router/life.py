"""The life of one request. It does no I/O: commands and outputs go to callbacks.

    source --offer--> prefill --offers--> decode --outputs--> client

Source and prefill are both optional, and both only save time: if either fails, the next in line
gets an offer with an error, and computes the tokens itself. If the decode worker fails, the request
is placed again with the tokens that it has produced.
"""

import secrets
from collections.abc import Callable

from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Export, Pull, PullResult, Submit
from router.dispatch import Dispatcher, Ticket
from router.fleet import Fleet, Worker
from router.placement import Plan

MAX_LOST_WORKERS = 2


class RequestLife:
    def __init__(
        self,
        request: pb.GenerateRequest,
        fleet: Fleet,
        dispatcher: Dispatcher,
        emit: Callable[[pb.Output], None],
    ) -> None:
        """`emit` gets every output, of which exactly one, the last, has a finish."""
        self._request, self._fleet, self._emit = request, fleet, emit
        self._dispatcher = dispatcher
        self._ticket = Ticket(request, self._on_plan, self._on_refusal)
        self._attempts: dict[str, Worker] = {}
        self._leases: dict[str, Worker] = {}
        """By the id of the attempt that pulls; the worker is the one that offers."""
        self._decode_id = ""
        self._prefill_reuse: pb.Reuse | None = None
        self._has_answered = False
        self._num_lost_workers = 0
        self.has_ended = False

    def start(self) -> None:
        """Ask for a placement, at first and whenever the request must move."""
        self._dispatcher.submit(self._ticket)

    def _on_plan(self, plan: Plan) -> None:
        self._dispatch(
            plan, len(self._request.packed_token_ids) // 4 + len(self._request.output_token_ids)
        )
        placement = pb.Placement(
            prefill_worker=plan.prefill or plan.decode,
            decode_worker=plan.decode,
            reason=plan.reason,
            num_predicted_cached_tokens=plan.num_cached_tokens,
        )
        self._emit(pb.Output(request_id=self._request.request_id, placement=placement))

    def _on_refusal(self, error: pb.Error) -> None:
        self._end(pb.Output(finish=pb.FINISH_ERROR, error=error))

    def cancel(self) -> None:
        if not self.has_ended:
            self._end(pb.Output(finish=pb.FINISH_CANCELLED))

    def on_offer(self, offer: Offer) -> None:
        if puller := self._attempts.get(offer.lease_id):
            puller.send(Command(offer=offer))

    def on_pull(self, result: PullResult) -> None:
        self._release(result.attempt_id)
        if result.attempt_id == self._decode_id and result.outcome != PullResult.PULLED:
            self._withdraw(keep=self._decode_id)

    def on_output(self, output: pb.Output) -> None:
        attempt_id = output.request_id
        if output.finish:
            del self._attempts.pop(attempt_id).attempts[attempt_id]
            self._release(attempt_id)
        if attempt_id != self._decode_id:
            self._prefill_reuse = output.reuse
            self._dispatcher.on_prefilled(self._ticket)
            if output.finish in (pb.FINISH_ERROR, pb.FINISH_SUSPENDED):
                self._break_lease(self._decode_id, "the prefill failed")
            return
        self._request.output_token_ids.extend(output.token_ids)
        self._dispatcher.on_output(self._ticket, output)
        self._account(output)
        is_suspended = output.finish == pb.FINISH_SUSPENDED
        if output.finish and not is_suspended:
            self._end(output)
            return
        output.request_id, output.finish = self._request.request_id, pb.FINISH_NONE
        self._emit(output)
        if is_suspended:
            self._withdraw()
            self.start()

    def on_worker_lost(self, worker_id: str) -> None:
        decode = self._attempts.get(self._decode_id)
        if decode is not None and decode.id == worker_id:
            self._withdraw()
            self._num_lost_workers += 1
            if self._num_lost_workers < MAX_LOST_WORKERS:
                self.start()
            else:
                self._fail(pb.Error.INTERNAL, "two workers died while running this request")
            return
        for attempt_id in [i for i, worker in self._attempts.items() if worker.id == worker_id]:
            del self._attempts[attempt_id]
            self._release(attempt_id)
        for lease_id in [i for i, worker in self._leases.items() if worker.id == worker_id]:
            self._break_lease(lease_id, "the source was lost")

    def _dispatch(self, plan: Plan, num_tokens: int) -> None:
        workers, self._decode_id, self._prefill_reuse = self._fleet.workers, _new_id(), None
        first = Submit(attempt_id=_new_id() if plan.prefill else self._decode_id)
        if plan.source:
            first.pull.num_tokens = plan.source.snapshot.num_tokens
            first.pull.source = pb.Reuse.POOL if plan.source.is_pool else pb.Reuse.PEER
        if plan.source and not plan.source.is_pool:
            export = Export(lease_id=first.attempt_id, key=plan.source.snapshot.key)
            self._lease(first.attempt_id, workers[plan.source.holder]).send(Command(export=export))
        if plan.prefill:
            first.export_lease_id = self._decode_id
            self._submit(first, self._lease(self._decode_id, workers[plan.prefill]))
            # Sent now, so that the decode worker reserves memory and pulls rows as they come.
            pull = Pull(num_tokens=num_tokens - 1, source=pb.Reuse.PEER)
            self._submit(Submit(attempt_id=self._decode_id, pull=pull), workers[plan.decode])
        else:
            self._submit(first, workers[plan.decode])

    def _submit(self, submit: Submit, worker: Worker) -> None:
        submit.request.CopyFrom(self._request)
        self._attempts[submit.attempt_id], worker.attempts[submit.attempt_id] = worker, self
        worker.send(Command(submit=submit))

    def _lease(self, lease_id: str, worker: Worker) -> Worker:
        self._leases[lease_id], worker.leases[lease_id] = worker, self
        return worker

    def _release(self, lease_id: str) -> None:
        if worker := self._leases.pop(lease_id, None):
            del worker.leases[lease_id]
            worker.send(Command(release=lease_id))

    def _break_lease(self, lease_id: str, reason: str) -> None:
        self._release(lease_id)
        self.on_offer(Offer(lease_id=lease_id, error=reason))

    def _withdraw(self, keep: str = "") -> None:
        for attempt_id in [i for i in self._attempts if i != keep]:
            worker = self._attempts.pop(attempt_id)
            del worker.attempts[attempt_id]
            worker.send(Command(abort=attempt_id))
        for lease_id in list(self._leases):
            self._release(lease_id)

    def _account(self, output: pb.Output) -> None:
        """What the decode worker resumed from is not cached if the prefill worker computed it."""
        if self._has_answered:
            output.ClearField("reuse")
        elif output.token_ids:
            self._has_answered, reuse, earlier = True, output.reuse, self._prefill_reuse
            if earlier is not None:
                moved_bytes = reuse.moved_bytes + earlier.moved_bytes
                is_earlier = earlier.num_cached_tokens <= reuse.num_cached_tokens
                if is_earlier and reuse.miss_reason != "pull_failed":
                    reuse.CopyFrom(earlier)
                reuse.moved_bytes = moved_bytes
            num_prompt_tokens = len(self._request.packed_token_ids) // 4
            reuse.num_cached_tokens = min(reuse.num_cached_tokens, num_prompt_tokens)

    def _fail(self, code: "pb.Error.Code.ValueType", message: str) -> None:
        self._end(error_output("", code, message))

    def _end(self, output: pb.Output) -> None:
        self.has_ended, output.request_id = True, self._request.request_id
        self._withdraw()
        self._emit(output)
        self._dispatcher.finish(self._ticket)


def _new_id() -> str:
    return secrets.token_hex(8)
