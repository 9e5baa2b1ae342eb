import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from baton.bench.texts import Texts
from baton.bench.traces import load_sessions
from baton.bench.workload import IdealCache, count_ideal_prefill_tokens, limit, scale_time
from cluster_api.errors import UserError


def mooncake(timestamp, input_length, output_length, hash_ids):
    return json.dumps(dict(locals()))


def request(length, answer, ids, think=None):
    return {"in": length, "out": answer, "hash_ids": ids, "think_time": think}


# Two conversations behind one system prompt; the third request continues the first.
LINES = [
    mooncake(1000, 1100, 100, [0, 1, 2]),
    mooncake(1500, 700, 50, [0, 3]),
    mooncake(4000, 1600, 20, [0, 1, 4, 5]),
]
PLAIN = "\n".join(LINES).encode() + b"\n"
AGENT = {
    "id": "one",
    "block_size": 64,
    "requests": [
        request(130, 10, [1, 2]),
        request(200, 30, [1, 2, 3], think=4.5),
        {"type": "subagent", "requests": [request(70, 5, [9], think=-1)]},
        request(205, 0, [1, 2, 3], think=2),
        request(260, 8, [1, 7, 8, 10]),
    ],
}


@pytest.fixture
def load(tmp_path):
    def from_bytes(data, **options):
        (tmp_path / "trace.jsonl").write_bytes(data)
        return load_sessions(tmp_path / "trace.jsonl", **options)

    return from_bytes


def ideal_reuse(sessions):
    ideal = IdealCache()
    return [[ideal.serve(turn) for turn in session.turns] for session in sessions]


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a/trace.jsonl", data)
        archive.writestr("__MACOSX/a/._trace.jsonl", b"\0\5")
    return buffer.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:xz") as archive:
        for name, content in (("README.md", b"# Traces"), ("trace.jsonl.gz", gzip.compress(data))):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_mooncake_requests_become_conversations(load):
    first, second = sessions = load(PLAIN)
    assert [(t.num_prompt_tokens, t.earliest_seconds) for t in first.turns] == [
        (1100, 0),
        (1600, 3),
    ]
    assert (second.start_seconds, second.turns[0].num_output_tokens) == (0.5, 50)
    assert first.turns[0].answer in first.turns[1].prompt
    assert ideal_reuse(sessions) == [[0, 1199], [512]]


def test_an_agents_turns_carry_an_answer_only_where_it_fits(load):
    (session,) = load(json.dumps(AGENT, indent=2).encode())
    assert session.name == "one"
    assert [turn.num_prompt_tokens for turn in session.turns] == [130, 200, 70, 205, 260]
    assert [turn.num_output_tokens for turn in session.turns] == [10, 30, 5, 1, 8]
    assert [turn.think_seconds for turn in session.turns] == [0, 4.5, 0, 2, 0]
    # With the answer; a sub-agent; without the answer; a rewritten history.
    assert ideal_reuse([session]) == [[0, 139, 0, 200, 64]]


def test_ids_of_one_agent_mean_nothing_to_another(load):
    first, second = ideal_reuse(load(f"{json.dumps(AGENT)}\n{json.dumps(AGENT)}".encode()))
    assert first == second


FORMS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "joined files with boms": lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf"),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \t\n\n"),
    "no last newline": bytes.rstrip,
    "array": lambda data: b"[" + b",\n".join(data.splitlines()) + b"]",
    "out of order": lambda data: b"\n".join(reversed(data.splitlines())),
    "more fields": lambda data: data.replace(b"{", '{"note": "\u2028é", '.encode()),
    "numbers as floats and text": lambda data: data.replace(b"1100", b"1.1e3").replace(
        b"700", b'"700"'
    ),
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zip": zipped,
    "tar": tarred,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_reads_the_same_in_every_form(load, form):
    assert load(FORMS[form](PLAIN)) == load(PLAIN)


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    for name in ("b", "a"):
        (tmp_path / f"{name}.json").write_text(json.dumps(AGENT | {"id": name}))
    (tmp_path / "notes.txt").write_text("not a trace")
    assert [session.name for session in load_sessions(tmp_path)] == ["a", "b"]
    assert len(load_sessions(tmp_path, max_sessions=1)) == 1


@pytest.mark.parametrize("form", ["crlf", "cr", "bom", "gzip", "tar"])
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('{"timestamp": 1, "input_le', "not JSON"),
        ("7", "expected a JSON object"),
        (f"[{LINES[0]}, 7]", "expected a JSON object"),
        ('{"timestamp": 1}', "input_length: Field required"),
        (mooncake(1, -5, 1, []), "input_length: .* not -5"),
        (mooncake(1, True, 1, [0]), "input_length: .* not True"),
        (mooncake(float("nan"), 5, 1, [0]), "timestamp"),
        (mooncake(1, 5, 1, ["a"]), "hash_ids.0"),
        (mooncake(1, 5000, 1, [0]), "1 hash ids do not fit 5000 tokens .*--block-tokens"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(load, form, row, problem):
    with pytest.raises(UserError, match=f"trace.jsonl.*, line 3: {problem}"):
        load(FORMS[form](f"{LINES[0]}\n\n{row}\n{LINES[1]}\n".encode()))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "holds no requests"),
        (b"[]", "holds no requests"),
        (b"[" + LINES[0].encode(), "ends inside an array"),
        (gzip.compress(PLAIN)[:-9], "damaged or cut short"),
        (lzma.compress(PLAIN)[:-9], "damaged or cut short"),
        (zipped(PLAIN)[:-9], "damaged or cut short"),
        (json.dumps({"requests": [request(5, 1, []), {"in": 5}]}).encode(), "requests.1.out"),
        (json.dumps({"requests": [request(500, 1, [1])]}).encode(), "request 1: 1 hash ids"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_refused(load, data, problem):
    with pytest.raises(UserError, match=problem):
        load(data)


def test_another_block_size(load):
    (session,) = load(mooncake(0, 40, 1, [0, 1, 2]).encode(), block_tokens=16)
    assert session.turns[0].num_prompt_tokens == 40


def test_the_synthetic_workload_has_its_stated_shape():
    sessions = load_sessions("synthetic", max_sessions=2)
    turns = sessions[0].turns
    assert [len(turns), turns[0].num_prompt_tokens, turns[0].num_output_tokens] == [30, 30_000, 900]
    assert turns[29].num_prompt_tokens == 30_000 + 29 * (900 + 2048)
    assert count_ideal_prefill_tokens(sessions) == 20_000 + 2 * (10_000 + 29 * 2049)


@pytest.mark.parametrize("scale", [0.001, 0.1, 3])
def test_scaling_keeps_what_prompts_share(load, scale):
    first, second = load(PLAIN, scale=scale)
    texts = Texts()
    opening, later, other = (texts.tokens(t.prompt).tolist() for t in first.turns + second.turns)
    num_shared = max(1, round(512 * scale))
    assert len(later) == pytest.approx(1600 * scale, abs=2)
    assert later[: len(opening)] == opening
    assert other[:num_shared] == opening[:num_shared]


def test_limits_end_sessions_and_cap_pauses(load):
    sessions = load(json.dumps(AGENT).encode())
    assert len(limit(sessions, max_tokens=229)[0].turns) == 1
    assert limit(sessions, max_tokens=100) == []
    (shortened,) = scale_time(limit(sessions, max_turns=4), 0.5, max_think_seconds=2)
    assert [turn.think_seconds for turn in shortened.turns] == [0, 2, 0, 1]
