"""Tokens from a router, then text from a gateway: python examples/client.py ROUTER [GATEWAY]

It needs only `baton-client`. In `k3-mini`, a byte's id is its value.
"""

import sys

from baton_client import ChatMessage, ChatRequest, Client, GenerateRequest, Sampling


def main(router: str = "127.0.0.1:8001", gateway: str | None = None) -> None:
    sampling = Sampling(max_tokens=32, temperature=0, ignore_eos=True)
    with Client([router], gateway=gateway) as client:
        request = GenerateRequest(token_ids=list(b"Hello"), sampling=sampling)
        print([token for output in client.generate(request) for token in output.token_ids])
        if gateway:
            hello = ChatMessage(role="user", content="Hello")
            for piece in client.chat(ChatRequest(messages=[hello], sampling=sampling)):
                print(piece.reasoning + piece.content, end="", flush=True)
            print()


if __name__ == "__main__":
    main(*sys.argv[1:])
