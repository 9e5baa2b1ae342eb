from cluster_api.proto.generation_pb2 import FINISH_STOP, Output
from gateway.pacing import Pacer


def put(pacer, request_id, token_id, **fields):
    output = Output(request_id=request_id, token_ids=[token_id], **fields)
    pacer.put(request_id, output, is_urgent=bool(output.finish))


async def take(pacer):
    return {output.request_id: list(output.token_ids) for output in await pacer.take()}


async def test_waiting_tokens_go_out_together_and_an_ending_goes_at_once(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("gateway.pacing.monotonic", lambda: now[0])
    pacer = Pacer(events_per_second=100)
    put(pacer, "a", 1)
    assert await take(pacer) == {"a": [1]}
    for token_id in (2, 3):
        put(pacer, "a", token_id)
        put(pacer, "b", token_id)
    put(pacer, "b", 4, finish=FINISH_STOP)
    assert await take(pacer) == {"b": [2, 3, 4]}
    now[0] = 0.01
    assert await take(pacer) == {"a": [2, 3]}


async def test_tokens_still_merge_when_writing_takes_longer_than_the_pause(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("gateway.pacing.monotonic", lambda: now[0])
    pacer = Pacer(events_per_second=100)
    put(pacer, "a", 1)
    await take(pacer)
    now[0] = 1.0
    put(pacer, "a", 2)
    put(pacer, "b", 1, finish=FINISH_STOP)
    assert await take(pacer) == {"b": [1]}
    put(pacer, "a", 3)
    now[0] = 1.02
    assert await take(pacer) == {"a": [2, 3]}
