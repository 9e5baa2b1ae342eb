"""Marking and awaiting the work queued on the calling thread's GPU stream. A CPU queues none."""

import torch


def record_event(device: torch.device) -> "torch.cuda.Event | None":
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)  # waiting for it leaves the core free
    event.record()
    return event


def finish_queued_work(device: torch.device) -> None:
    if event := record_event(device):
        event.synchronize()
