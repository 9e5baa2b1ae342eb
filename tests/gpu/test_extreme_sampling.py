"""Extreme values of every sampling field, over HTTP and gRPC, with K3's size of vocabulary.

No worker may die, no answer may be a server's error, and a stream beside them must stay exact.
It runs on a GPU or a CPU. GPU_TEST_VLLM_ARGS may give flags for every engine.
"""

import json
import math
import os
import shlex
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2_grpc import RouterStub
from k3_cpu.checkpoints.vocabulary import END_OF_MESSAGE, control_id
from k3_cpu.plugin import has_gpu
from tests.support.answers import prompt_of
from tests.support.cluster import Cluster, wait_for
from tests.support.greedy_clients import costly_grammars
from tests.support.wide_model import K3_VOCAB_SIZE as VOCAB
from tests.support.wide_model import write_wide_model

pytestmark = pytest.mark.engine
CONTEXT, END = 128, control_id(END_OF_MESSAGE)
# So that a request whose max_tokens is clamped ends soon.
PROMPT, NEARLY_FULL = prompt_of(3), prompt_of(CONTEXT - 2)
NUM_MIXED = 300 if has_gpu() else 40
# The RMS error of a stream's logprobs. In bf16 they vary with the batch.
TOLERANCE = 0.2 if has_gpu() else 1e-3

INTEGERS = [-(2**31), -1, 0, 1, 2**31 - 1]
FLOATS = [-1.0, 0.0, 1e-45, 1e-7, 1.0, 2.0, 3e38]
SCHEMAS = ['{"$ref":"#"}', '{"type":"integer"}', '{"enum":[]}', "{", ""]
REGEXES = ["[0-9]{3}", "(", ""]


def ids(count):
    return list(range(VOCAB - count, VOCAB))


def biases(*values):
    many = [dict.fromkeys(ids(count), 1.0) for count in (1024, 1025, 50_000)]
    return [*many, {VOCAB: 1.0}, *({VOCAB - 1: value, 65: value} for value in values)]


SHARED = {
    "max_tokens": [0, 1, 2**31 - 1, 2**32 - 1],
    "min_tokens": [1, 2, 2**31 - 1, 2**32 - 1],
    "top_k": [*INTEGERS, VOCAB - 1, VOCAB + 1],
    "seed": [-(2**63), -1, 0, 2**63 - 1],
    "logprobs": [*INTEGERS, 20, 21],
    "prompt_logprobs": [*INTEGERS, 20, 21],
    "ignore_eos": [True, False],
    "stop_token_ids": [[VOCAB], [2**32 - 1], [END], ids(127), ids(128), ids(129)],
}
FLOAT_FIELDS = ["temperature", "top_p", "min_p"]
FLOAT_FIELDS += [f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")]
GRPC = {
    **SHARED,
    **{name: [*FLOATS, -2.0, math.inf, -math.inf, math.nan] for name in FLOAT_FIELDS},
    "logit_bias": biases(3e38, -3e38, math.inf, -math.inf, math.nan),
    "json_schema": SCHEMAS,
    "regex": REGEXES,
}
HTTP = {
    **{
        name: [*values, -(2**63), 2**63, 2**64 - 1] if type(values[0]) is int else values
        for name, values in SHARED.items()
    },
    **{name: [*FLOATS, -2.0, 5e-324, 1e308] for name in FLOAT_FIELDS},
    "logit_bias": [*biases(1e308, -1e308), {-1: 1.0}, {2**64: 1.0}],
    "n": [0, 2, 2**31],
    "allowed_token_ids": [[], [-1], [VOCAB], [END], [97], ids(1024), ids(1025), ids(VOCAB)],
    "logprob_token_ids": [[-1], [VOCAB], ids(1), ids(256), ids(257)],
    "bad_words": [[""], ["a"], ["a" * 1025], ["a" * 100_000], [f"w{i}" for i in range(129)]],
    "stop": [[""], ["a"], ["a" * 100_000], list("abcde")],
    "thinking_token_budget": [-2, 0, 2**31, 2**64 - 1],
    "priority": [-(2**63), -(2**31), 2**31 - 1, 2**63],
    "stream_interval": [0, 2**63],
    "truncate_prompt_tokens": [-1, 0, 1, 2**63 - 1],
    "routed_experts_prompt_start": [-1, 1, 2**63],
    "watermarking": [True],
    "echo": [True],
    "repetition_detection": [
        {"max_pattern_size": size, "min_count": count}
        for size, count in [(1, 2), (1024, 2**63), (2**63, 2), (-1, 0)]
    ],
    "structured_outputs": [
        *({"json": schema} for schema in SCHEMAS),
        *({"regex": regex} for regex in REGEXES),
        *({"grammar": grammar} for grammar in ("root ::= root", 'root ::= "a" root', "x")),
        {"choice": [""]},
        {"json_object": True},
        {"structural_tag": "{}"},
    ],
}
FIELDS = {"http": HTTP, "grpc": GRPC}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    flags = [
        f"--max-model-len={CONTEXT}",
        "--max-num-seqs=16",
        "--max-num-batched-tokens=256",
        f"--kv-cache-memory-bytes={1 << 29}",
        *(["--gpu-memory-utilization=0.02"] if has_gpu() else []),
        *shlex.split(os.environ.get("GPU_TEST_VLLM_ARGS", "")),
    ]
    model = write_wide_model(folder / "model")
    cluster = Cluster(folder, f"--model={model}", "--", *flags)
    with cluster, grpc.insecure_channel(cluster.grpc_address) as channel:
        cluster.router, cluster.first_workers = RouterStub(channel), worker_ids(cluster)
        yield cluster


def worker_ids(cluster):
    return sorted(worker["id"] for worker in cluster.workers())


def ask(cluster, protocol, fields, route="auto"):
    """The answer's status as HTTP would give it, and its text."""
    prompt = NEARLY_FULL if fields.get("max_tokens", 0) > CONTEXT else PROMPT
    fields = {"max_tokens": 2, **fields}
    if protocol == "http":
        body, headers = {"prompt": prompt, **fields}, {"x-baton-route": route}
        response = cluster.http.post("/v1/completions", json=body, headers=headers)
        return response.status_code, response.text
    request = pb.GenerateRequest(token_ids=prompt, sampling=fields, route=f"ROUTE_{route.upper()}")
    try:
        outputs = list(cluster.router.Generate(request, timeout=120))
    except grpc.RpcError as error:
        codes = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}
        return codes.get(error.code(), 500), error.details()
    tokens = [token for output in outputs for token in output.token_ids]
    return 200 if tokens and max(tokens) < VOCAB else 500, str(tokens)


def ask_all(cluster, cases):
    """Several at a time, so that they also share steps with each other."""
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda case: ask(cluster, *case), cases))
    pairs = zip(cases, answers, strict=True)
    assert not [(str(case)[:300], answer) for case, answer in pairs if answer[0] not in (200, 400)]
    return [status for status, _ in answers]


def stream(cluster, prompt):
    """A greedy answer's tokens and their logprobs."""
    body = {"prompt": prompt, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, "stream": True}
    tokens, logprobs = [], []
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                assert "choices" in event, event
                tokens += event["choices"][0]["token_ids"]
                logprobs += event["choices"][0]["logprobs"]["token_logprobs"]
    assert len(tokens) == 64
    return tokens, logprobs


def error_of(cluster, prompt, tokens, logprobs):
    """Scores the answer as a prompt, alone. Unlike a second answer, that cannot take another path.

    Each token must have the logprob that the stream gave it, and none may be more likely.
    """
    sampling = pb.Sampling(max_tokens=1, prompt_logprobs=1)
    outputs = cluster.router.Generate(
        pb.GenerateRequest(token_ids=prompt + tokens, sampling=sampling)
    )
    rows = [row for output in outputs for row in output.prompt_logprobs][-len(tokens) :]
    errors = [
        max(abs(row.values[0] - logprob), row.values[1] - row.values[0])
        for row, logprob in zip(rows, logprobs, strict=True)
    ]
    return math.sqrt(statistics.fmean(error**2 for error in errors))


@contextmanager
def beside_exact_streams(cluster):
    stop, answers = threading.Event(), []

    def keep_streaming():
        while not stop.is_set():
            prompt = prompt_of(40, seed=len(answers))
            answers.append((prompt, *stream(cluster, prompt)))

    with ThreadPoolExecutor(1) as threads:
        streaming = threads.submit(keep_streaming)
        try:
            yield
        finally:
            stop.set()
        streaming.result()
    errors = [error_of(cluster, *answer) for answer in answers]
    control = error_of(cluster, prompt_of(40, seed="another"), *answers[0][1:])
    print(f"\n{len(errors)} streams, worst error {max(errors):.2g}; wrong prompt {control:.2g}")
    assert max(errors) < TOLERANCE < control
    assert worker_ids(cluster) == cluster.first_workers


def test_extreme_values_hurt_no_worker_and_no_stream(wide):
    assert GRPC.keys() == {field.name for field in pb.Sampling.DESCRIPTOR.fields}
    alone = [
        (protocol, {name: value})
        for protocol, fields in FIELDS.items()
        for name, values in fields.items()
        for value in values
    ]
    started = time.monotonic()
    with beside_exact_streams(wide):
        statuses = ask_all(wide, alone)
        # Of the values that pass alone, since one bad value would keep the rest from the engine.
        served = [case for case, status in zip(alone, statuses, strict=True) if status == 200]
        mixed = draw_mixtures(served)
        mixed_statuses = ask_all(wide, mixed)
    seconds = time.monotonic() - started
    print(f"alone {Counter(statuses)}, mixed {Counter(mixed_statuses)}, in {seconds:.0f} s")
    assert len(served) > len(alone) / 3 and mixed_statuses.count(200) > len(mixed) / 3


def draw_mixtures(served):
    mixtures = []

    @seed(0)
    @settings(
        max_examples=NUM_MIXED,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(list(FIELDS)), st.sampled_from(["local", "disaggregated"]), st.data())
    def draw(protocol, route, data):
        own = [fields for each, fields in served if each == protocol]
        picks = data.draw(st.lists(st.integers(0, len(own) - 1), min_size=3, max_size=8))
        mixtures.append((protocol, {k: v for pick in picks for k, v in own[pick].items()}, route))

    draw()
    return mixtures


@pytest.mark.parametrize(
    ("protocol", "fields", "status", "said"),
    [
        ("grpc", {"max_tokens": 2**31 - 1}, 200, ""),
        ("http", {"allowed_token_ids": ids(1024)}, 200, ""),
        ("http", {"allowed_token_ids": ids(1025)}, 400, "allowed_token_ids"),
        ("http", {"logit_bias": dict.fromkeys(ids(1025), 1)}, 400, "logit_bias"),
        ("grpc", {"logit_bias": dict.fromkeys(ids(1025), 1)}, 400, "logit_bias"),
        ("grpc", {"logit_bias": {VOCAB - 1: math.inf}, "top_p": 0.5}, 200, str(VOCAB - 1)),
        ("grpc", {"stop_token_ids": ids(128), "min_tokens": 1}, 400, "stop_token_ids"),
        ("http", {"stop_token_ids": ids(128), "min_tokens": 1}, 400, "stop_token_ids"),
        ("http", {"allowed_token_ids": [97], "bad_words": ["a"]}, 400, "allowed_token_ids"),
        ("http", {"structured_outputs": {"json": {"$ref": "#"}}}, 400, ""),
        ("grpc", {"json_schema": '{"$ref":"#"}'}, 400, ""),
        ("http", {"structured_outputs": {"grammar": "root ::= root"}}, 400, "grammar"),
        ("http", {"structured_outputs": {"regex": "b"}, "allowed_token_ids": [97]}, 400, "grammar"),
    ],
)
def test_a_value_past_the_runners_limit_is_clamped_or_named(wide, protocol, fields, status, said):
    answer = ask(wide, protocol, fields)
    assert answer[0] == status and said in answer[1]


@pytest.mark.skipif(has_gpu(), reason="many cores would compile them before they are seen")
def test_costly_grammars_hold_up_no_other_and_stop_with_their_clients(wide):
    (worker,) = (psutil.Process(each["pid"]) for each in wide.workers("decode"))
    others = set(worker.children(recursive=True))

    def compilers():
        return set(worker.children(recursive=True)) - others

    with costly_grammars(wide.port, 2):
        wait_for(lambda: len(compilers()) == 2, 60, "both compilations")
        assert ask(wide, "grpc", {"json_schema": '{"enum": ["other"]}'})[0] == 200
        wait_for(compilers, 1, "a compilation that still runs")
    wait_for(lambda: not compilers(), 5, "the compilations to stop")
