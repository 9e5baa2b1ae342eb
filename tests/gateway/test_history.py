"""Whatever was left in a conversation, the session goes on. Over a scripted router."""

import base64
import io

import pytest
from matplotlib.figure import Figure

from tests.support.agents import bodies
from tests.support.scripted_router import text_of

_, CHAT, RESPONSES, MESSAGES = bodies()
USER = {"role": "user", "content": "go on"}


def encoded(content):
    return base64.b64encode(content).decode()


def pdf_of(text):
    figure, file = Figure(), io.BytesIO()
    figure.text(0.1, 0.5, text)
    figure.savefig(file, format="pdf")
    return encoded(file.getvalue())


def call(name, arguments="{}"):
    return {"id": f"id-{name}", "function": {"name": name, "arguments": arguments}}


def calls(*each):
    return {"role": "assistant", "tool_calls": list(each)}


def result(name, content=None):
    return {"role": "tool", "tool_call_id": f"id-{name}", "content": content or name.upper()}


def said(role, *parts):
    return {"role": role, "content": list(parts)}


def document(**source):
    return {"type": "document", "source": source}


def send(http, path, history, **fields):
    field = "input" if path == RESPONSES else "messages"
    return http.post(path, json={**bodies()[path], field: history, **fields})


USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
ANSWER = {"type": "tool_result", "tool_use_id": "a", "content": "F"}
FOUND = [{"type": "function", "name": "a b"}, {"type": "mcp"}]
SHELL = {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}}
ODD = '⟨argument key="arguments" type="array"⟩[1]⟦argument⟩'
HISTORIES = {
    "an orphaned result": (CHAT, [result("gone")], 'tool="unknown" index="1"⟩GONE', "tool_call_id"),
    "an orphan beside a result": (
        *(CHAT, [calls(call("f")), result("gone"), result("f")]),
        *('tool="f" index="1"⟩F⟦message⟩∎⟨message role="tool" tool="unknown"', "tool_call_id"),
    ),
    "a result after a user's message": (
        *(CHAT, [calls(call("read"), call("erase")), result("erase"), USER, result("read")]),
        *('tool="read" index="2"⟩READ', None),
    ),
    "an output after a user's message": (
        RESPONSES,
        [
            *({"type": "function_call", "call_id": n, "name": n} for n in ("read", "erase")),
            {"type": "function_call_output", "call_id": "erase", "output": "ERASE"},
            USER,
            {"type": "function_call_output", "call_id": "read", "output": "READ"},
        ],
        *('tool="read" index="2"⟩READ', None),
    ),
    "a tool_result after a user's message": (
        MESSAGES,
        [
            said("assistant", USE, USE | {"id": "b", "name": "g"}),
            said("user", ANSWER | {"tool_use_id": "b", "content": "G"}, "a note"),
            said("user", ANSWER),
        ],
        *('tool="f" index="2"⟩F', None),
    ),
    "a result after the next answer": (
        *(CHAT, [calls(call("slow")), calls(call("f")), result("slow")]),
        *('tool="slow" index="1"⟩SLOW', None),
    ),
    "an orphan after a call without a result": (
        *(CHAT, [calls(call("erase")), USER, result("gone")]),
        *('tool="unknown" index="1"⟩GONE', "tool_call_id"),
    ),
    "ids that a proxy rewrote": (
        *(CHAT, [calls(call("f"), call("g")), result("x"), result("y")]),
        *('tool="g" index="2"⟩Y', "tool_call_id"),
    ),
    "one id for two calls": (
        *(CHAT, [calls(call("f"), call("g") | {"id": "id-f"}), result("f"), result("f", "G")]),
        *('tool="g" index="2"⟩G', None),
    ),
    "a flat call with a number as its id": (
        *(CHAT, [calls({"id": 0, "name": "f"}), USER, result("f") | {"tool_call_id": 0}]),
        *('tool="f" index="1"⟩F', None),
    ),
    "rows as a result": (
        CHAT,
        [calls(call("f")), result("f", [1, {"k": 2}])],
        '[1, {"k": 2}]',
        None,
    ),
    "false as a result": (
        CHAT,
        [calls(call("f")), result("f") | {"content": False}],
        "⟩false",
        None,
    ),
    "a bare string as a part": (CHAT, [said("user", "what type")], "⟩what type⟦", None),
    "a null text": (CHAT, [said("assistant", {"type": "text", "text": None})], "response⟩⟦", None),
    "reasoning as a part": (
        *(CHAT, [said("assistant", {"type": "thinking", "thinking": [{"text": "why"}]}, "so")]),
        *("⟩why⟦think⟩⟨response⟩so⟦", None),
    ),
    "a proxy's reasoning": (
        *(CHAT, [said("assistant") | {"reasoning_details": [{"text": "why"}, {"data": "AA"}]}]),
        *("⟩why⟦think⟩", "messages.reasoning_details"),
    ),
    "a tool that is loaded twice": (
        *(CHAT, [{"role": "system", "tools": [{"function": {"name": "f"}}]}] * 2),
        *("More tools", None),
    ),
    "endless digits": (CHAT, [calls(call("f", f'{{"k": {"9" * 5000}}}'))], '⟩{"k": 99', None),
    "endless brackets": (CHAT, [calls(call("f", '{"k": ' + "[" * 5000))], '⟩{"k": [[', None),
    "a file in a plain data URL": (
        *(CHAT, [said("user", {"type": "file", "file": {"file_data": "data:,a%20b,c"}})]),
        *("⟩a b,c⟦", None),
    ),
    "a UTF-16 file": (
        *(MESSAGES, [said("user", document(type="base64", data=encoded("é".encode("utf-16"))))]),
        *("not sent as UTF-8 text", "document"),
    ),
    "an object in a tool_result": (
        *(MESSAGES, [said("assistant", USE), said("user", ANSWER | {"content": {"k": 1}})]),
        *('tool="f" index="1"⟩{"k": 1}', None),
    ),
    "an MCP call inside an answer": (
        MESSAGES,
        [said("assistant", USE | {"type": "mcp_tool_use"}, ANSWER | {"type": "mcp_tool_result"})],
        *('tool="f" index="1"⟩F', None),
    ),
    "an addition of a tool that is gone": (
        MESSAGES,
        [
            said(
                "system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
            )
        ],
        *("go on", "tool_addition"),
    ),
    "a search that found odd tools": (
        RESPONSES,
        [
            {"type": "tool_search_call", "call_id": "a", "arguments": {}},
            {"type": "tool_search_output", "call_id": "a", "tools": FOUND},
        ],
        *('tool="tool_search" index="1"⟩{"name": "a b"', "tools.mcp"),
    ),
    "another agent's message": (
        *(
            RESPONSES,
            [{"type": "agent_message", "content": [{"type": "input_text", "text": "do"}]}],
        ),
        *('role="user"⟩do⟦', "input.agent_message"),
    ),
    "null arguments": (CHAT, [calls(call("f", "null"))], 'index="1"⟩⟦call⟩', None),
    "a list as arguments": (CHAT, [calls(call("f", "[1]"))], ODD, None),
    "arguments encoded twice": (CHAT, [calls(call("f", r'"{\"k\": 1}"'))], 'key="k"', None),
    "cut arguments": (CHAT, [calls(call("f", '{"k": '))], '⟩{"k": ⟦json⟩', None),
    "an object as a result": (CHAT, [calls(call("f")), result("f", {"k": 1})], '{"k": 1}', None),
    "a function call of before tools": (
        CHAT,
        [
            {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
            {"role": "function", "name": "f", "content": "F"},
        ],
        *('tool="f" index="1"⟩F', None),
    ),
    "audio": (CHAT, [said("user", {"type": "input_audio"})], "[Left out: ", "input_audio"),
    "a text file": (
        CHAT,
        [said("user", {"type": "file", "file": {"file_data": encoded(b"\xef\xbb\xbfnotes")}})],
        *("⟩notes⟦", None),
    ),
    "a stored file": (
        *(RESPONSES, [said("user", {"type": "input_file", "file_id": "file-1"})]),
        *("[Left out: ", "input_file"),
    ),
    "a compaction item": (
        *(RESPONSES, [{"type": "compaction", "encrypted_content": "AAAA"}]),
        *("[Left out: earlier turns", "input.compaction"),
    ),
    "a hosted call": (
        *(RESPONSES, [{"type": "web_search_call", "id": "ws", "status": "completed"}]),
        *("go on", "input.web_search_call"),
    ),
    "an MCP call": (
        *(RESPONSES, [{"type": "mcp_call", "id": "m", "name": "f", "output": "F"}]),
        *('tool="f" index="1"⟩F', "input.mcp_call"),
    ),
    "an older Codex's shell": (
        *(RESPONSES, [SHELL, {"type": "function_call_output", "call_id": "a", "output": "F"}]),
        *('tool="local_shell" index="1"⟩F', "input.local_shell_call"),
    ),
    "an orphaned output": (
        *(RESPONSES, [{"type": "function_call_output", "call_id": "a", "output": "F"}]),
        *('tool="unknown" index="1"⟩F', "tool_call_id"),
    ),
    "a call's odd arguments": (
        *(RESPONSES, [{"type": "function_call", "call_id": "a", "name": "f", "arguments": [1]}]),
        *(ODD, None),
    ),
    "a text document": (
        *(MESSAGES, [said("user", document(type="text", data="notes") | {"title": "T"})]),
        *("⟩T\nnotes⟦", None),
    ),
    "a damaged PDF": (
        *(MESSAGES, [said("user", document(type="base64", data=encoded(b"%PDF-1.4 ")))]),
        *("[Left out: a document", "document"),
    ),
    "a server's tool": (
        *(
            MESSAGES,
            [said("assistant", {"type": "server_tool_use"}, {"type": "text", "text": "t"})],
        ),
        *("⟨response⟩t⟦", "server_tool_use"),
    ),
    "a compaction block": (
        *(MESSAGES, [said("assistant", {"type": "compaction", "content": "summary"})]),
        *("⟩summary⟦", None),
    ),
    "an orphaned tool_result": (
        *(MESSAGES, [said("user", {"type": "tool_result", "tool_use_id": "a", "content": "F"})]),
        *('tool="unknown" index="1"⟩F', "tool_call_id"),
    ),
    "an input that is a list": (MESSAGES, [said("assistant", USE | {"input": [1]})], ODD, None),
}


@pytest.mark.parametrize("case", HISTORIES)
def test_a_history_is_rendered_and_what_was_left_out_is_named(http, router, case):
    path, history, shown, ignored = HISTORIES[case]
    for stream in (False, True):
        response = send(http, path, [*history, USER], stream=stream)
        assert response.status_code == 200, response.text
        assert response.headers.get("x-baton-ignored") == ignored
        assert shown in text_of(router.requests[-1])


def test_a_pdfs_text_is_read_in_each_api(http, router):
    data = pdf_of("Quarterly numbers")
    url, block = f"data:application/pdf;base64,{data}", document(type="base64", data=data)
    answer = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    for path, history, kind in (
        (CHAT, [said("user", {"type": "file", "file": {"file_data": url}})], "file"),
        (RESPONSES, [said("user", {"type": "input_file", "file_data": url})], "input_file"),
        (MESSAGES, [said("assistant", USE), said("user", answer)], "document"),
    ):
        assert send(http, path, history).headers["x-baton-ignored"] == f"{kind}.images"
        assert "Quarterly numbers" in text_of(router.requests[-1])


@pytest.mark.parametrize(
    ("path", "wrong", "place"),
    [
        (CHAT, calls({"function": {"name": 1}}), "messages[1].tool_calls"),
        (RESPONSES, {"type": "function_call", "call_id": "a"}, "input[1]"),
        (RESPONSES, said("user", {"type": "input_text"}), "input[1].content[0]"),
        (MESSAGES, said("user", USE), "messages[1].content[0]"),
    ],
)
def test_what_is_really_wrong_is_refused_by_its_place(http, path, wrong, place):
    extra = {RESPONSES: {"instructions": "first"}, MESSAGES: {"system": "first"}}.get(path, {})
    response = send(http, path, [USER, wrong, USER], **extra)
    assert response.status_code == 400 and place in response.json()["error"]["message"]
