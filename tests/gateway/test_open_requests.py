from contextlib import ExitStack

import pytest

from gateway.errors import ApiError
from gateway.open_requests import OpenRequests


def test_the_largest_upload_gives_way_and_every_byte_is_returned():
    requests, refused = OpenRequests(max_requests=9, budget_bytes=100), []
    with ExitStack() as stack:
        for name, size in [("small", 5), ("large", 40), ("new", 10)]:
            held = stack.enter_context(requests.open())
            stack.enter_context(requests.uploading(held, lambda name=name: refused.append(name)))
            requests.add(held, size)
        assert (refused, requests.used_bytes) == (["large"], 30)
    assert requests.used_bytes == 0


def test_a_body_counts_until_its_answer_ends_and_is_never_taken_back():
    requests, refused = OpenRequests(max_requests=2, budget_bytes=100), []
    with requests.open() as running:
        with requests.uploading(running, lambda: refused.append("running")):
            requests.add(running, 50)
        with requests.open() as new, requests.uploading(new, lambda: refused.append("new")):
            requests.add(new, 26)
            with pytest.raises(ApiError, match="too many requests"), requests.open():
                pass
        assert (refused, requests.used_bytes) == (["new"], 50)
    assert requests.used_bytes == 0
