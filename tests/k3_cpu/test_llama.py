import pytest

from tests.support.cluster import SMALL_CACHE, Cluster

pytestmark = pytest.mark.engine
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def greedy_tokens_of_transformers(max_tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=max_tokens)
    return tokens[0, prompt["input_ids"].shape[1] :].tolist()


def test_a_trained_model_answers_through_a_handoff_as_transformers_does(tmp_path):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 24, "return_token_ids": True}
    with Cluster(tmp_path, f"--model={MODEL}", "--", *SMALL_CACHE) as cluster:
        reply = cluster.http.post(
            "/v1/chat/completions",
            json={"model": MODEL, **body},
            headers={"x-baton-route": "disaggregated"},
        )
    assert reply.status_code == 200, reply.text
    choice = reply.json()["choices"][0]
    assert int(reply.headers["x-baton-moved-bytes"]) > 0
    assert "Paris" in choice["message"]["content"]
    assert choice["token_ids"] == greedy_tokens_of_transformers(24)
