"""Whom a prompt delays besides its own worker's prompts, and who delays it.

A step with a prompt in it stalls the streams of its worker, and of every data-parallel rank in that
worker's group, for the whole step. Another worker on the same GPU loses only the time of the step's
kernels, which for a small turn is a fraction of the step: the rest is their launch.
"""

from typing import NamedTuple

from router.scheduling.types import PlacementRequest, WorkerView

# A stream that is expected is likely to have begun by the end of a prefill this long.
_ARRIVAL_SECONDS = 2.0


class Interference(NamedTuple):
    num_streams: int
    """Being written, on the worker and the ranks that step with it."""
    num_expected: float
    """Streams that may begin there soon."""
    lockstep_backlog: float
    """Seconds for which another of those ranks has prompts of its own."""
    num_device_streams: int
    """Being written by other workers on its GPUs."""
    num_device_prompts: int
    device_backlog: float
    """The seconds of those prompts."""
    num_device_expected: float
    """Streams that may begin on those workers soon."""
    prefill_share: float
    """Of the last seconds, the share that its GPUs spent on prompts, for any worker."""

    def stream_delay_seconds(self, stall_seconds: float, kernel_seconds: float) -> float:
        """Summed over all streams. Ranks that compute prompts at the same time stall them once."""
        num_own = self.num_streams + _count_arriving(self.num_expected, stall_seconds)
        num_arriving = _count_arriving(self.num_device_expected, kernel_seconds)
        stall = stall_seconds - min(stall_seconds, self.lockstep_backlog) / 2
        return stall * num_own + kernel_seconds * (self.num_device_streams + num_arriving)


def _count_arriving(num_expected: float, seconds: float) -> float:
    return num_expected * min(1.0, seconds / _ARRIVAL_SECONDS)


def measure_interference(worker: WorkerView, request: PlacementRequest) -> Interference:
    num_streams, num_expected = _count_present_and_expected(worker, request)
    num_device_streams = num_device_prompts = 0
    lockstep_backlog = device_backlog = num_device_expected = 0.0
    prefill_share = worker.prefill_share
    for rank in worker.lockstep:
        lockstep_backlog = max(lockstep_backlog, rank.backlog_seconds)
    for other in worker.same_device:
        num_device_streams += other.num_writing
        num_device_prompts += other.num_prefills
        device_backlog += other.backlog_seconds
        num_device_expected += _count_present_and_expected(other, request)[1]
        prefill_share = min(1.0, prefill_share + other.prefill_share)
    device = num_device_streams, num_device_prompts, device_backlog, num_device_expected
    return Interference(num_streams, num_expected, lockstep_backlog, *device, prefill_share)


def refuses_long_prompts(decode: WorkerView, request: PlacementRequest) -> bool:
    """Whether a prompt of several steps should wait for a prefill worker, however busy that is."""
    num_streams, _, num_returning = _count_streams(decode, request)
    # On a GPU that is already computing prompts, a second at once makes neither end sooner.
    is_device_busy = any(other.backlog_seconds for other in decode.same_device)
    return num_streams + num_returning >= 0.5 or is_device_busy


def _count_present_and_expected(worker: WorkerView, request: PlacementRequest) -> tuple[int, float]:
    if worker.role != "decode":
        return 0, 0.0
    num_streams, num_unstarted, num_returning = _count_streams(worker, request)
    return num_streams, num_unstarted + num_returning + 1  # one from a session that is new


def _count_streams(decode: WorkerView, request: PlacementRequest) -> tuple[int, int, float]:
    """Over its group: being written, waiting for a prefill, and expected from other sessions."""
    num_writing, num_unstarted = decode.num_writing, decode.num_unstarted
    num_returning = max(0.0, decode.num_returning - (decode.id in request.resumable))
    for rank in decode.lockstep:
        num_writing += rank.num_writing
        num_unstarted += rank.num_unstarted
        num_returning += rank.num_returning
    return num_writing, num_unstarted, num_returning
