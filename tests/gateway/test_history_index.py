from hypothesis import given, settings
from hypothesis import strategies as st

from cluster_api.config.gateway import GatewayConfig
from gateway.conversation import ConversationReader
from gateway.k3.encoder import ChatEncoder
from gateway.k3.history import HistoryIndex
from gateway.k3.results import label_results
from k3_cpu.chat_format import render_chat

OPTIONS = {"add_generation_prompt": True}
TEXTS, IDS = st.sampled_from(["", "a", "b"]), st.sampled_from("xyz")
CALLS = st.fixed_dictionaries({"id": IDS, "name": st.sampled_from("fg")})
MESSAGES = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": TEXTS}),
    st.fixed_dictionaries(
        {"role": st.just("tool"), "content": TEXTS, "tool_call_id": IDS, "name": st.just("h")}
    ),
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(["assistant", "model"]),
            "tool_calls": st.lists(CALLS, max_size=2),
        },
        optional={"reasoning": TEXTS},
    ),
)


def encode(messages, **options):
    pieces = render_chat(messages, **options)
    return [i for piece in pieces for i in ([piece] if isinstance(piece, int) else piece.encode())]


def read(messages, names, skipped=range(0)):
    checked = ConversationReader(GatewayConfig(), False, set()).read(messages, skipped)
    return label_results(checked, set(), names)


def chat(num_rounds, text="a"):
    pair = [{"role": "assistant", "content": text}, {"role": "user", "content": "b"}]
    return [{"role": "user", "content": "go"}, *pair * num_rounds]


class Turns:
    def __init__(self, id_bytes=1 << 20, index_bytes=1 << 20):
        self.encoder = ChatEncoder(encode, id_bytes)
        self.index = HistoryIndex(self.encoder, index_bytes)

    async def take(self, messages, tenant="", options=OPTIONS):
        """Checks the ids against those of the whole chat, and returns the places skipped."""
        history = self.index.find(messages, options, tenant)
        new = read(messages, history.call_names, history.skipped)
        encoded = await self.encoder(new, options, tenant, history.groups)
        self.index.keep(history, encoded.settled_keys)
        assert encoded.token_ids.tolist() == encode(read(messages, {}), **options)
        return history.skipped


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.lists(MESSAGES, min_size=2)), max_size=8))
async def test_ids_are_those_of_the_whole_chat_as_it_grows_and_is_rewritten(steps):
    turns, messages = Turns(), []
    for num_dropped, added in steps:
        messages = [*messages[: len(messages) - num_dropped], *added]
        await turns.take(messages)


async def test_a_turn_skips_what_the_last_one_settled():
    turns = Turns()
    skipped = [await turns.take(chat(num_rounds)) for num_rounds in (3, 4, 4, 7, 11)]
    assert skipped == [range(0), range(1, 5), range(1, 7), range(1, 7), range(0)]


async def test_nothing_is_skipped_for_another_tenant_other_options_or_other_text():
    turns = Turns()
    await turns.take(chat(3), "red")
    assert not await turns.take(chat(4), "blue")
    assert not await turns.take(chat(4), "red", OPTIONS | {"thinking": False})
    assert not await turns.take(chat(4, "changed"), "red")
    assert await turns.take(chat(4), "red")


async def test_a_late_result_is_named_after_a_skipped_call_and_an_early_one_is_not():
    call = {"role": "assistant", "tool_calls": [{"id": "x", "name": "f"}]}
    result = {"role": "tool", "tool_call_id": "x", "name": "h", "content": "r"}
    turns = Turns()
    await turns.take([call, *chat(2)])
    assert await turns.take([call, *chat(3), result])
    assert not await turns.take([result, call, *chat(3)])


async def test_a_history_whose_ids_were_evicted_is_read_again():
    turns = Turns(id_bytes=1000)
    await turns.take(chat(3, "a" * 1000))
    assert not await turns.take(chat(4, "a" * 1000))


async def test_a_chat_has_one_entry_and_all_stay_within_their_bytes():
    turns, fresh = Turns(index_bytes=2000), Turns()
    for num_rounds in (2, 3, 4):
        await turns.take(chat(num_rounds))
    await fresh.take(chat(4))
    assert turns.index.used_bytes == fresh.index.used_bytes > 0
    for num_rounds in range(2, 30):
        await turns.take(chat(num_rounds, str(num_rounds)))
        assert turns.index.used_bytes <= 2000
