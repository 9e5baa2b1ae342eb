"""A coding agent's loop in each API, through the vendor's own SDK."""

import json
from dataclasses import dataclass

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SYSTEM = "You are a coding agent. " * 12


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list
    """Of (id, name, arguments)."""
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int


class ChatAgent:
    def __init__(self, sdk, model, stream):
        self.sdk, self.model, self.stream = sdk, model, stream
        self.history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Go."}]

    def turn(self, **extra):
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        fields = {"model": self.model, "messages": self.history, "tools": tools}
        if self.stream:
            chunks = self.sdk.chat.completions.create(
                **fields, stream=True, stream_options={"include_usage": True}, extra_body=extra
            )
            reasoning, text, calls = "", "", {}
            for chunk in chunks:
                usage = chunk.usage
                for delta in (choice.delta for choice in chunk.choices):
                    reasoning += getattr(delta, "reasoning_content", "")
                    text += delta.content or ""
                    for call in delta.tool_calls or ():
                        whole = calls.setdefault(call.index, [call.id, call.function.name, ""])
                        whole[2] += call.function.arguments
            calls = list(calls.values())
        else:
            answer = self.sdk.chat.completions.create(**fields, extra_body=extra)
            message, usage = answer.choices[0].message, answer.usage
            reasoning, text = message.reasoning_content or "", message.content or ""
            calls = [
                (c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()
            ]
        sent = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in calls
        ]
        self.history.append(
            {
                "role": "assistant",
                "content": text,
                "reasoning_content": reasoning,
                "tool_calls": sent,
            }
        )
        calls = [(id_, name, json.loads(arguments)) for id_, name, arguments in calls]
        cached = usage.prompt_tokens_details.cached_tokens
        return Turn(reasoning, text, calls, usage.prompt_tokens, cached, usage.completion_tokens)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": i, "content": r} for i, r in results]


class ResponsesAgent:
    def __init__(self, sdk, model, stream):
        self.sdk, self.model, self.stream = sdk, model, stream
        self.history = [{"role": "user", "content": "Go."}]

    def turn(self, **extra):
        fields = {
            "model": self.model,
            "instructions": SYSTEM,
            "input": self.history,
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
            "store": False,
            "extra_body": extra,
        }
        if self.stream:
            with self.sdk.responses.stream(**fields) as events:
                answer = events.get_final_response()
        else:
            answer = self.sdk.responses.create(**fields)
        items, usage = answer.output, answer.usage
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in items]
        return Turn(
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
            answer.output_text,
            [(i.call_id, i.name, json.loads(i.arguments)) for i in items if hasattr(i, "call_id")],
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
        )

    def answer(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": i, "output": r} for i, r in results
        ]


class MessagesAgent:
    def __init__(self, sdk, model, stream):
        self.sdk, self.model, self.stream = sdk, model, stream
        self.history = [{"role": "user", "content": "Go."}]

    def turn(self, **extra):
        fields = {
            "model": self.model,
            "system": SYSTEM,
            "messages": self.history,
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive"},
            "max_tokens": 60_000,
            "timeout": 120,
            "extra_body": extra,
        }
        if self.stream:
            with self.sdk.messages.stream(**fields) as events:
                answer = events.get_final_message()
        else:
            answer = self.sdk.messages.create(**fields)
        blocks, usage = answer.content, answer.usage
        self.history.append({"role": "assistant", "content": blocks})
        cached = usage.cache_read_input_tokens
        return Turn(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
            usage.input_tokens + cached + usage.cache_creation_input_tokens,
            cached,
            usage.output_tokens,
        )

    def answer(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in results]
        self.history.append({"role": "user", "content": blocks})


def make_agent(api, openai_sdk, anthropic_sdk, model, stream):
    if api == "messages":
        return MessagesAgent(anthropic_sdk, model, stream)
    return {"chat": ChatAgent, "responses": ResponsesAgent}[api](openai_sdk, model, stream)


def call_of(path, index=1):
    """In the notation of `tokens_of`."""
    argument = f'⟨argument key="path" type="string"⟩{path}⟦argument⟩'
    return f'⟨call tool="read" index="{index}"⟩{argument}⟦call⟩'


def answer_with(*calls, reasoning="Let me look.", text="Reading."):
    return f"{reasoning}⟦think⟩⟨response⟩{text}⟦response⟩⟨tools⟩{''.join(calls)}⟦tools⟩⟦message⟩∎"


def bodies(text="hi", **fields):
    """The smallest request for each generating route, by its path."""
    messages = [{"role": "user", "content": text}]
    each = {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": messages},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": messages, "max_tokens": 1000},
    }
    return {path: {"model": "k3", **body, **fields} for path, body in each.items()}


def json_format(path, schema=SCHEMA, **fields):
    wanted = {"name": "n", "schema": schema, **fields}
    return {
        "/v1/chat/completions": {"response_format": {"type": "json_schema", "json_schema": wanted}},
        "/v1/responses": {"text": {"format": {"type": "json_schema", **wanted}}},
        "/v1/messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[path]


def events_of(response):
    lines = (line for line in response.iter_lines() if line.startswith("data: {"))
    return (json.loads(line.removeprefix("data: ")) for line in lines)
