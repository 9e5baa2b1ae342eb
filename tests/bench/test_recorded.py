"""The gateway's recorder, read back by the trace reader."""

import json
from itertools import cycle

import pytest

from baton.bench.texts import Texts
from baton.bench.traces import load_sessions
from baton.bench.workload import count_ideal_prefill_tokens, scale_tokens, synthetic_sessions
from cluster_api.errors import UserError
from cluster_api.keys import pack_tokens
from cluster_api.proto.generation_pb2 import GenerateRequest
from gateway.recorder import TraceFolder, TraceHasher


def request(prompt, answer=(1,), **fields):
    return GenerateRequest(packed_token_ids=pack_tokens(prompt), output_token_ids=answer, **fields)


def record(path, requests, num_gateways=1, max_bytes=1 << 30):
    """One every three seconds, each lasting one, through the gateways in turn."""
    gateways = [(TraceHasher("s"), TraceFolder(path, max_bytes)) for _ in range(num_gateways)]
    for index, (each, (hasher, folder)) in enumerate(zip(requests, cycle(gateways), strict=False)):
        folder.append(hasher.describe(each, 3 * index, 1).model_dump_json().encode() + b"\n")
    return load_sessions(path)


def replay(sessions):
    texts = Texts()
    for turns in zip(*(session.turns for session in sessions), strict=True):
        for turn in turns:
            yield request(texts.tokens(turn.prompt), texts.tokens([turn.answer]).tolist())


def lengths(sessions):
    return [[(t.num_prompt_tokens, t.num_output_tokens) for t in s.turns] for s in sessions]


def ideal_prefill(path, *requests):
    return count_ideal_prefill_tokens(record(path, requests))


@pytest.mark.parametrize(("scale", "num_gateways"), [(0.03, 1), (0.03, 2), (1, 3)])
def test_a_recorded_replay_has_its_sources_sessions_and_reuse(tmp_path, scale, num_gateways):
    source = scale_tokens(synthetic_sessions(3, 5), scale)
    recorded = record(tmp_path, replay(source), num_gateways)
    assert lengths(recorded) == lengths(source)
    assert [session.start_seconds for session in recorded] == [0, 3, 6]
    assert [turn.think_seconds for turn in recorded[0].turns] == [0, 8, 8, 8, 8]
    # Each later session's shared prompt is known to a block.
    error = count_ideal_prefill_tokens(recorded) - count_ideal_prefill_tokens(source)
    assert 0 <= error < 2 * 16


def test_a_dropped_answer_a_retry_and_a_rewritten_history_are_told_apart(tmp_path):
    prompt, answer = list(range(100)), [7] * 40
    requests = [
        request(prompt, answer),
        request(prompt, [8] * 40),
        request(prompt + [9] * 60),
        request(prompt[:50] + [5] * 50),
    ]
    assert ideal_prefill(tmp_path, *requests) == 100 + 1 + 60 + 52


@pytest.mark.parametrize("other", [{"cache_salt": "b"}, {"media": [{"offset": 3, "digest": "b"}]}])
def test_other_tenants_and_other_images_share_nothing(tmp_path, other):
    assert ideal_prefill(tmp_path, request([7] * 99), request([7] * 99, **other)) == 198


def test_a_line_holds_no_token_and_its_ids_depend_on_the_secret():
    given = request([123_456] * 40, [654_321] * 9, tenant="red", cache_salt="red\0", request_id="x")
    one, other = (TraceHasher(secret).describe(given, 0, 1) for secret in "ab")
    assert not {one.prompt_id, *one.hash_ids} & {other.prompt_id, *other.hash_ids}
    values = json.loads(one.model_dump_json()).values()
    numbers = [n for value in values for n in (value if isinstance(value, list) else [value])]
    assert all(isinstance(n, int | float) and n not in (123_456, 654_321) for n in numbers)


def test_the_folder_stays_within_its_bound_and_what_is_left_still_joins(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    source = synthetic_sessions(2, 40, 4096, 1000, 300, 100)
    left = record(tmp_path, replay(source), max_bytes=64 << 10)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.jsonl")) <= 64 << 10
    assert (tmp_path / "notes.txt").exists()
    assert len(left) == 2 and all(5 < len(session.turns) < 40 for session in left)
    assert lengths(left)[0][-1] == lengths(source)[0][-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"hash_ids": []}, "ids do not fit"), ({"baton_trace": 2}, "baton_trace")],
)
def test_a_bad_line_is_named(tmp_path, change, cause):
    line = TraceHasher("s").describe(request([7] * 99), 0, 1).model_dump()
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(line)}\n{json.dumps(line | change)}")
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        load_sessions(tmp_path)


def test_a_path_that_is_no_folder_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"gateway\.trace_path: cannot write"):
        TraceFolder(tmp_path / "file", 1 << 20)
