import base64
import random
from urllib.parse import quote

import pytest
from blake3 import blake3

from gateway.data_urls import decode_data, plain_text
from gateway.long_text import SLICE_CHARS, digest_text

CONTENT = random.Random(0).randbytes(2 * SLICE_CHARS + 2)
ENCODED = base64.b64encode(CONTENT).decode()
FORMS = {
    "base64": ENCODED,
    "unpadded": ENCODED.rstrip("="),
    "url-safe": base64.urlsafe_b64encode(CONTENT).decode(),
    "in lines": base64.encodebytes(CONTENT).decode(),
    "a url": f"data:application/pdf;base64,{quote(ENCODED)}",
    "percent": f"data:,{quote(CONTENT)}",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_document_is_the_same_across_slices(form):
    assert decode_data(FORMS[form]) == CONTENT


@pytest.mark.parametrize("data", ["", "data:", "data:text/plain", "A" * (SLICE_CHARS + 1)], ids=len)
def test_what_cannot_be_decoded_is_empty(data):
    assert decode_data(data) == b""


def test_text_is_cut_between_characters_and_refused_if_it_ends_inside_one():
    text = "中" * SLICE_CHARS
    assert plain_text(bytearray(text.encode("utf-8-sig"))) == text
    assert plain_text(bytearray(text.encode()[:-1])) == ""
    assert digest_text(text) == blake3(text.encode()).digest()
