"""The blocking client."""

import time
from collections.abc import Iterator
from itertools import cycle
from typing import Self

import grpc

from baton_client.base import BaseClient
from baton_client.generation_pb2 import GenerateRequest, Output
from baton_client.text_pb2 import ChatOutput, ChatRequest


class Client(BaseClient):
    """Its calls raise `grpc.RpcError`. Closing one's iterator cancels the request."""

    _grpc = grpc

    def generate(self, request: GenerateRequest) -> Iterator[Output]:
        """Each token exactly once, through another router if need be."""
        answer, routers = self._begin(request)
        for router in cycle(routers):
            call = router(answer.request, metadata=self._metadata)
            try:
                for output in call:
                    answer.note(output)
                    yield output
                    if answer.has_ended:
                        return
            except grpc.RpcError as error:
                if (pause := answer.pause_after(error.code())) is None:
                    raise
                time.sleep(pause)
            finally:
                call.cancel()

    def chat(self, request: ChatRequest) -> Iterator[ChatOutput]:
        """The gateway itself carries the answer past a lost router."""
        call = self._call_chat(request)
        try:
            yield from call
        finally:
            call.cancel()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
