"""Images, as far as the router. The vision tower itself needs a GPU."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image

from cluster_api.keys import PrefixKeys
from tests.support.agents import bodies
from tests.support.scripted_router import text_of

_, CHAT, RESPONSES, MESSAGES = bodies()


def png(colour, size=(84, 56)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def data_url(*look):
    return f"data:image/png;base64,{base64.b64encode(png(*look)).decode()}"


def ask(http, *urls, key="key", **extra):
    parts = [{"type": "image_url", "image_url": {"url": url}, **extra} for url in urls]
    body = {"messages": [{"role": "user", "content": parts}]}
    return http.post(CHAT, json=body, headers={"authorization": f"Bearer {key}"})


def key_of(request, num_tokens=None):
    keys = PrefixKeys.of_request(request)
    return keys.at(num_tokens or len(keys))


@pytest.fixture
def image_host():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/red.png": 200, "/moved": 302}.get(self.path, 404))
            self.send_header("location", f"http://127.0.0.1:{server.server_port}/red.png")
            self.end_headers()
            self.wfile.write(png("red") if self.path == "/red.png" else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def test_keys_follow_an_images_content_and_not_the_clients_name_for_it(http, router):
    for colour in ("red", "red", "blue"):
        response = ask(http, data_url(colour), uuid="same")
        assert response.is_success, response.text
    assert ask(http, data_url("red"), key="other-key").is_success
    red, again, blue, others = router.requests
    assert red.packed_token_ids == blue.packed_token_ids and "image 84x56" in text_of(red)
    assert key_of(red) == key_of(again) != key_of(blue)
    assert key_of(red, red.media[0].offset) == key_of(blue, red.media[0].offset)
    assert red.media[0].digest != others.media[0].digest
    assert sum(map(len, red.engine_request)) > 84 * 56 * 3  # the pixels travel
    assert text_of(red)[: red.checkpoints[-1]].endswith("∎")


def test_each_api_carries_the_same_image(http, router):
    url = data_url("red")
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    ask(http, url)
    for path, field, part in (
        (RESPONSES, "input", {"type": "input_image", "image_url": url}),
        (MESSAGES, "messages", {"type": "image", "source": source}),
    ):
        body = {**bodies()[path], field: [{"role": "user", "content": [part]}]}
        assert http.post(path, json=body).is_success
    first, *others = (list(request.media) for request in router.requests)
    assert len(first) == 1 and others == [first, first]


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_stays_in_its_result_in_each_api(http, router, stream):
    url, function = data_url("red"), {"name": "view", "arguments": "{}"}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    chat = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": url}]},
    ]
    output = [{"type": "input_image", "image_url": url}]
    items = [
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    use = {"type": "tool_use", "id": "a", "name": "view", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    messages = [
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result | {"content": [{"type": "image", "source": source}]}]},
    ]
    for path, history in ((CHAT, chat), (RESPONSES, items), (MESSAGES, messages)):
        body = bodies(stream=stream)[path] | {"input" if path == RESPONSES else "messages": history}
        assert http.post(path, json=body).is_success
        after = text_of(router.requests[-1]).partition('role="tool" tool="view" index="1"⟩')[2]
        assert "image 84x56" in after.partition("⟦message⟩")[0]


def test_results_pair_with_their_calls_across_an_image(http, router):
    source = {"type": "base64", "media_type": "image/png", "data": data_url("red").split(",")[1]}
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in ("ls", "view")]
    results = [
        {"type": "tool_result", "tool_use_id": name, "content": content}
        for name, content in (("view", [{"type": "image", "source": source}]), ("ls", "files"))
    ]
    messages = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    assert http.post(MESSAGES, json={**bodies()[MESSAGES], "messages": messages}).is_success
    prompt = text_of(router.requests[0])
    assert 'tool="ls" index="1"⟩files' in prompt and 'tool="view" index="2"' in prompt
    assert len(router.requests[0].media) == 1
    assert "image 84x56" in prompt.rpartition('index="2"⟩')[2].partition("⟦message⟩")[0]
    assert 'role="user"' not in prompt


@pytest.mark.parametrize("url", ["data:image/png;base64,AAAA", "https://unlisted.invalid/a.png"])
def test_an_image_in_the_history_that_cannot_be_loaded_becomes_a_notice(http, router, url):
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": each}}]}
        for each in (url, data_url("red"))
    ]
    response = http.post(CHAT, json={"messages": messages})
    assert response.headers["x-baton-ignored"] == "image"
    assert "[Left out: " in text_of(router.requests[0]) and len(router.requests[0].media) == 1


def test_only_a_listed_host_is_fetched_from(http, image_host, tmp_path):
    port, asked = image_host
    (tmp_path / "red.png").write_bytes(png("red"))
    for url in (f"http://127.0.0.1:{port}/red.png", (tmp_path / "red.png").as_uri()):
        response = ask(http, url)
        assert response.status_code == 400 and "image_domains" in response.text
    assert asked == []
    assert ask(http, f"http://localhost:{port}/red.png").is_success
    for path in ("/moved", "/absent"):
        assert ask(http, f"http://localhost:{port}{path}").is_client_error
    assert asked == ["/red.png", "/moved", "/absent"]


def test_a_broken_image_or_too_many_are_refused(http, router):
    assert "limits.images" in ask(http, *[data_url("red")] * 4).text
    for url in ("data:", "data:image/png;base64,AAAA", data_url("red")[:-60]):
        assert ask(http, url).is_client_error
    assert router.requests == []


def test_a_small_file_of_many_pixels_is_refused_before_it_reaches_the_link(http, router):
    response = ask(http, data_url("red", (280, 280)))
    assert response.status_code == 413 and "limits.image_bytes" in response.text
    content = [{"type": "image_url", "image_url": {"url": data_url("red")}}]
    response = http.post(CHAT, json={"messages": [{"role": "user", "content": content}], "n": 8})
    assert response.status_code == 413
    assert ask(http, data_url("red")).is_success and len(router.requests) == 1
