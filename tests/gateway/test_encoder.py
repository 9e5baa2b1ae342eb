from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.k3.encoder import ChatEncoder
from k3_cpu.chat_format import render_chat

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"b": 1, "a": 2}'}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEXTS = st.sampled_from(["", "a", "b", "<|sep|>"])
MESSAGES = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": TEXTS}),
    st.just({"role": "system", "content": "", "tools": TOOLS}),
    st.fixed_dictionaries({"role": st.just("tool"), "content": TEXTS, "name": st.just("f")}),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": TEXTS},
        optional={"reasoning": TEXTS, "tool_calls": st.sampled_from([[CALL], [CALL, CALL]])},
    ),
)
OPTIONS = st.fixed_dictionaries(
    {"add_generation_prompt": st.booleans()},
    optional={
        "tools": st.just(TOOLS),
        "thinking": st.booleans(),
        "thinking_effort": st.sampled_from(["low", "max"]),
        "tool_choice": st.sampled_from(["none", "required"]),
        "response_format": st.just({"type": "json_object"}),
    },
)


def encode(messages, **options):
    pieces = render_chat(messages, **options)
    return [i for piece in pieces for i in ([piece] if isinstance(piece, int) else piece.encode())]


def user(text):
    return {"role": "user", "content": text}


SHARED = ChatEncoder(encode, 20_000)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(MESSAGES, min_size=1, max_size=8), OPTIONS)
async def test_ids_equal_the_encoders_own_whatever_was_cached(messages, options):
    assert (await SHARED(messages, options, "")).token_ids.tolist() == encode(messages, **options)
    assert SHARED.used_bytes <= 20_000


async def test_a_turn_tokenises_only_what_is_new_to_its_tenant():
    seen = []

    def recording(messages, **options):
        seen.extend(m["content"] for m in messages if m["content"] != ".")
        return encode(messages, **options)

    encoder, history = ChatEncoder(recording, 1 << 20), [user("one"), user("two")]
    await encoder(history, {}, "red")
    await encoder([*history, user("three")], {}, "red")
    await encoder(history, {}, "blue")
    assert seen == ["one", "two", "three", "one", "two"]


async def test_a_message_larger_than_the_cache_is_still_encoded():
    encoder, messages = ChatEncoder(encode, 1000), [user("x" * 1000)]
    options = {"add_generation_prompt": True}
    assert (await encoder(messages, options, "")).token_ids.tolist() == encode(messages)
    assert encoder.used_bytes <= 1000
