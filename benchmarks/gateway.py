"""The gateway's CPU time beside vLLM's own frontend's. Both sit on a router with no engine.

python -m benchmarks.gateway [--model FOLDER] [-- VLLM_FLAGS]
"""

import argparse
import asyncio
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import httpx
import psutil

from benchmarks import bpe_model
from cluster_api.proto import generation_pb2 as pb
from tests.support.cluster import HOST, free_port, wait_for
from tests.support.programs import REPOSITORY
from tests.support.scripted_router import ScriptedRouter, gateway_over

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"
HISTORY_TOKENS, NUM_TURNS, NUM_TOOLS = 100_000, 20, 24
NUM_STREAMS, ANSWER_TOKENS = 256, 600
SOURCE = inspect.getsource(argparse) * 8  # what a coding agent reads


def turn_body(path: str, num_rounds: int) -> dict:
    """A system prompt, tools, and rounds of one call with 1,500 characters of result."""
    fields = {name: {"type": "string", "description": SOURCE[:80]} for name in ("path", "pattern")}
    schema, text = {"type": "object", "properties": fields}, SOURCE[:300]
    tools = [{"name": f"tool{i}", "description": text} for i in range(NUM_TOOLS)]
    history = [{"role": "system", "content": SOURCE[:4000]}, {"role": "user", "content": "Go."}]
    for number in range(num_rounds):
        result, thought = SOURCE[1500 * number :][:1500], f"Step {number}. {SOURCE[:150]}"
        name, call_id, arguments = "tool0", f"call_{number}", {"path": f"file{number}.py"}
        function = {"name": name, "arguments": json.dumps(arguments)}
        if path == CHAT:
            call = {"id": call_id, "type": "function", "function": function}
            history.append({"role": "assistant", "reasoning": thought, "tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": call_id, "content": result})
        elif path == MESSAGES:
            call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            blocks = [{"type": "thinking", "thinking": thought, "signature": "s"}, call]
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            history.append({"role": "assistant", "content": blocks})
            history.append({"role": "user", "content": [answer]})
        else:
            parts = [{"type": "reasoning_text", "text": thought}]
            history.append({"type": "reasoning", "id": "r", "summary": [], "content": parts})
            history.append({"type": "function_call", "call_id": call_id, **function})
            history.append({"type": "function_call_output", "call_id": call_id, "output": result})
    if path == CHAT:
        tools = [{"type": "function", "function": {**t, "parameters": schema}} for t in tools]
        return {"messages": history, "tools": tools, "max_tokens": 1}
    if path == MESSAGES:
        tools = [{**tool, "input_schema": schema} for tool in tools]
        thinking = {"type": "adaptive"}
        return {"messages": history, "tools": tools, "max_tokens": 1, "thinking": thinking}
    tools = [{"type": "function", **tool, "parameters": schema} for tool in tools]
    return {"input": history, "tools": tools, "max_output_tokens": 1}


def steps_of(tokens: list[int], step_seconds: float):
    """Every stream gets one token at each tick of one clock, as from an engine."""

    async def script(request):
        last = request.sampling.max_tokens - 1
        for index in range(last + 1):
            finish = pb.FINISH_LENGTH if index == last else pb.FINISH_NONE
            yield pb.Output(token_ids=[tokens[index]], finish=finish)
            await asyncio.sleep(step_seconds and step_seconds - time.monotonic() % step_seconds)

    return script


def cpu_seconds(process: psutil.Process) -> float:
    """By the process's own clock: `cpu_times` counts in ticks of 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)  # Linux's clock_getcpuclockid


def measure_turns(http, process, path: str, make_body: Callable[[int], dict]) -> float:
    """Milliseconds of CPU for a turn that adds to a history that was seen before."""
    spent = 0.0
    for number in range(-2, NUM_TURNS):
        body = {"stream": True, **make_body(number)}
        before = cpu_seconds(process)
        http.post(path, json=body).raise_for_status()
        spent += (cpu_seconds(process) - before) * (number >= 0)
    return 1000 * spent / NUM_TURNS


async def read_stream(port: int) -> int:
    """The number of events. A bare socket, so that the reader is never the slow side."""
    messages = [{"role": "user", "content": "Go."}]
    body = json.dumps({"messages": messages, "stream": True, "max_tokens": ANSWER_TOKENS})
    head = "host: x\r\nconnection: close\r\ncontent-type: application/json"
    head += f"\r\ncontent-length: {len(body)}"
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    answer = await reader.read()
    writer.close()
    if b'"finish_reason":"length"' not in answer:
        raise RuntimeError(f"a stream did not finish: {answer[-300:]!r}")
    return answer.count(b"data: {")


async def measure_streams(port: int, process: psutil.Process) -> str:
    before, started, num_tokens = (
        cpu_seconds(process),
        time.monotonic(),
        NUM_STREAMS * ANSWER_TOKENS,
    )
    num_events = sum(await asyncio.gather(*(read_stream(port) for _ in range(NUM_STREAMS))))
    spent, seconds = cpu_seconds(process) - before, time.monotonic() - started
    return f"{num_tokens / spent:,.0f} ({num_tokens / num_events:.1f} an event, {seconds:.1f} s)"


def start_stock(stack: ExitStack, router, folder: Path, model: str, flags: list[str]):
    port, log = free_port(), folder / "stock.log"
    command = "benchmarks.stock_frontend", model, str(port), f"{HOST}:{router.port}", *flags
    child = subprocess.Popen(
        [sys.executable, "-m", *command],
        stdout=stack.enter_context(log.open("w")),
        stderr=subprocess.STDOUT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    )
    stack.callback(child.wait)
    stack.callback(child.kill)
    return child, log, httpx.Client(base_url=f"http://{HOST}:{port}", timeout=120, trust_env=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, a stand-in with a BPE tokenizer")
    parser.add_argument("flags", nargs="*")
    model, flags = vars(parser.parse_args()).values()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if model is None:
            os.environ["PYTHONPATH"] = str(REPOSITORY)  # its tokenizer's class is in this folder
            model, flags = str(bpe_model.write_model(folder / "k3")), [*bpe_model.FLAGS, *flags]
        router = stack.enter_context(ScriptedRouter())
        stock, log, theirs = start_stock(stack, router, folder, model, flags)
        ours = stack.enter_context(gateway_over(router, folder, f"--model={model}", "--", *flags))
        wait_for(lambda: "Uvicorn running" in log.read_text() or stock.poll(), 240, "vLLM")
        if stock.poll():
            sys.exit(log.read_text())
        sides = [
            (ours, psutil.Process(ours.child.process.pid)),
            (theirs, psutil.Process(stock.pid)),
        ]

        def tokenise(body: dict) -> list[int]:
            return ours.post("/tokenize", json=body).raise_for_status().json()["tokens"]

        rounds = next(n for n in count(5, 5) if len(tokenise(turn_body(CHAT, n))) > HISTORY_TOKENS)
        prompt, answer = turn_body(CHAT, rounds), tokenise({"prompt": SOURCE[:20_000]})
        longer = tokenise(turn_body(CHAT, rounds + NUM_TURNS))

        def messages(path: str, num_rounds: int, number: int, **fields) -> dict:
            return {"model": model, **turn_body(path, num_rounds + number), **fields}

        def token_ids(number: int, **fields) -> dict:
            return {"prompt": longer[: HISTORY_TOKENS + 500 * number], "max_tokens": 1, **fields}

        if theirs.post("/tokenize", json=prompt).json()["tokens"] != tokenise(prompt):
            sys.exit("the two frontends disagree on the prompt's tokens")
        size = f"{len(prompt['messages'])} messages, {len(json.dumps(prompt)):,} bytes"
        print(f"{len(tokenise(prompt)):,} tokens in {size}")
        print("| | Baton | vLLM's frontend |\n|---|---|---|")
        router.script = steps_of(answer, 0)
        turns = [
            *(("", path, partial(messages, path, rounds)) for path in (CHAT, MESSAGES, RESPONSES)),
            ("", COMPLETIONS, token_ids),
            (", ids echoed", CHAT, partial(messages, CHAT, rounds, return_token_ids=True)),
            (", ids echoed", COMPLETIONS, partial(token_ids, return_token_ids=True)),
        ]
        for note, path, make_body in turns:
            cells = (f"{measure_turns(*side, path, make_body):.1f}" for side in sides)
            print(f"| Warm turn, `{path}`{note}: ms of CPU | {' | '.join(cells)} |", flush=True)
        for name, step_seconds in (("saturated", 0), ("100 tokens/s each", 0.01)):
            router.script = steps_of(answer, step_seconds)
            cells = (asyncio.run(measure_streams(h.base_url.port, p)) for h, p in sides)
            label = f"{NUM_STREAMS} chat streams, {name}: tokens per CPU-second"
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
