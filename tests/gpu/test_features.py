"""K3's features on vLLM's own kernels, each through a handoff and a second turn.

The reference is always one engine: the decode worker alone, from a cold start. Set
GPU_TEST_VLLM_ARGS to flags that every engine on this machine needs.
"""

import base64
import io
import json
import os
import random
import shlex
from contextlib import contextmanager

import pytest

from k3_cpu.checkpoints.draft import DRAFTED_IDS
from k3_cpu.checkpoints.store import ensure_checkpoint
from k3_cpu.plugin import has_gpu
from tests.support.answers import complete, fresh_salt, prompt_of
from tests.support.cluster import Cluster, baton, wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not has_gpu(), reason="needs a GPU"),
]
BF16_TOLERANCE = 0.15


@contextmanager
def verified(folder, model, *flags, protocol="tcp"):
    """A cluster on which `baton verify` must also pass, under concurrent load."""
    cache_bytes = 3 << 30 if "slice" in model else 1 << 29
    shared = [
        "--gpu-memory-utilization=0.02",
        f"--kv-cache-memory-bytes={cache_bytes}",
        "--max-model-len=32768",
        "--max-num-seqs=8",
        *shlex.split(os.environ.get("GPU_TEST_VLLM_ARGS", "")),
    ]
    settings = f"--model={model}", f"--set=transfer.protocol={protocol}"
    with Cluster(folder, *settings, "--", *shared, *flags) as cluster:
        run = baton("verify", f"--url={cluster.url}", "--concurrency=8")
        print(run.stdout, run.stderr)
        yield cluster
        assert run.returncode == 0


def assert_close(actual, expected):
    """Where the two best tokens nearly tie, rounding may pick either, and the answers part."""
    errors = []
    for step, (got, want) in enumerate(zip(actual.tokens, expected.tokens, strict=True)):
        errors.append(abs(actual.logprobs[step] - expected.logprobs[step]))
        if got != want:
            break
    print(f"{len(errors)} steps compared, logprobs within {max(errors):.3f}")
    assert max(errors) <= BF16_TOLERANCE


@pytest.mark.parametrize("protocol", ["tcp", "nvlink_intra"])
@pytest.mark.parametrize("model", ["k3-mini", "k3-slice"])
def test_plain(tmp_path, model, protocol):
    with verified(tmp_path, model, protocol=protocol) as cluster:
        prompt = prompt_of(20_000)
        moved = complete(cluster, prompt, "disaggregated")
        assert moved.moved_bytes > 0
        assert_close(moved, complete(cluster, prompt, "local"))


def test_mxfp4_experts(tmp_path):
    with verified(tmp_path, "k3-slice-mxfp4", "--language-model-only") as cluster:
        assert {worker["traits"]["quantization"] for worker in cluster.workers()} == {"mxfp4"}


@pytest.mark.parametrize("method", ["ngram_gpu", "dspark"])
def test_speculation(tmp_path, method):
    options = {"method": method, "num_speculative_tokens": 3}
    if method == "dspark":
        options |= {"model": str(ensure_checkpoint("k3-mini-dspark"))}
        options |= {"attention_backend": "TRITON_MLA"}
    else:
        options |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    with verified(tmp_path, "k3-mini", f"--speculative-config={json.dumps(options)}") as cluster:
        # With two letters to choose from, some drafts are right.
        fields = {"logit_bias": dict.fromkeys(DRAFTED_IDS, 100), "max_tokens": 64}
        prompt, salt = prompt_of(900) + random.Random(0).choices(DRAFTED_IDS, k=99), fresh_salt()
        first = complete(cluster, prompt, "disaggregated", salt, **fields)
        assert_close(first, complete(cluster, prompt, "local", **fields))

        wait_for(lambda: not any(worker["running"] for worker in cluster.workers()))
        complete(cluster, prompt_of(2000), "local")  # gives the idle-time work its moment
        longer = prompt + first.tokens + prompt_of(30)
        second = complete(cluster, longer, "disaggregated", salt, **fields)
        assert_close(second, complete(cluster, longer, "local", **fields))
        print(f"second turn: {second.cached} cached of {len(prompt) + 64} seen")
        assert second.cached >= len(prompt) + 64 - 2
        accepted = wait_for(lambda: cluster.metric("vllm:spec_decode_num_accepted_tokens_total"))
        print(f"{accepted:.0f} drafts accepted")


def ask_about(cluster, seed, route, salt, earlier=()):
    from PIL import Image

    picture, png = (
        Image.frombytes("RGB", (280, 224), random.Random(seed).randbytes(188160)),
        io.BytesIO(),
    )
    picture.save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this picture? " * 8},
    ]
    body = {
        "model": cluster.model,
        "messages": [{"role": "user", "content": content}, *earlier],
        "chat_template_kwargs": {"thinking": False},
        "max_tokens": 8,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 20,
        "cache_salt": salt,
    }
    reply = cluster.http.post("/v1/chat/completions", json=body, headers={"x-baton-route": route})
    assert reply.status_code == 200, reply.text
    choice, usage = reply.json()["choices"][0], reply.json()["usage"]
    first = {
        each["token"]: each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]
    }
    num_computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return choice["message"]["content"], first, num_computed, reply.headers


def distance(first, second):
    return max((abs(first[token] - second[token]) for token in first.keys() & second), default=99)


def test_images(tmp_path):
    with verified(tmp_path, "k3-mini-vision", "--mm-encoder-attn-backend=TORCH_SDPA") as cluster:
        salt = fresh_salt()
        text, moved, num_cold, headers = ask_about(cluster, 1, "disaggregated", salt)
        assert int(headers["x-baton-moved-bytes"]) > 0
        assert distance(moved, ask_about(cluster, 1, "local", fresh_salt())[1]) < BF16_TOLERANCE

        turn = [{"role": "assistant", "content": text}, {"role": "user", "content": "And?"}]
        _, warm, num_computed, _ = ask_about(cluster, 1, "disaggregated", salt, turn)
        assert num_computed < num_cold / 2
        cold = ask_about(cluster, 1, "local", fresh_salt(), turn)[1]
        assert distance(warm, cold) < BF16_TOLERANCE

        _, other, num_computed, _ = ask_about(cluster, 2, "disaggregated", salt)
        assert num_computed > num_cold - 64
        assert distance(other, ask_about(cluster, 2, "local", fresh_salt())[1]) < BF16_TOLERANCE
        assert distance(other, moved) > BF16_TOLERANCE
