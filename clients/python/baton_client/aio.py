"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator
from itertools import cycle
from typing import Self

import grpc

from baton_client.base import BaseClient
from baton_client.generation_pb2 import GenerateRequest, Output
from baton_client.text_pb2 import ChatOutput, ChatRequest


class AsyncClient(BaseClient):
    """`Client` for asyncio. Make it inside the loop that uses it."""

    _grpc = grpc.aio

    async def generate(self, request: GenerateRequest) -> AsyncIterator[Output]:
        answer, routers = self._begin(request)
        for router in cycle(routers):
            call = router(answer.request, metadata=self._metadata)
            try:
                async for output in call:
                    answer.note(output)
                    yield output
                    if answer.has_ended:
                        return
            except grpc.aio.AioRpcError as error:
                if (pause := answer.pause_after(error.code())) is None:
                    raise
                await asyncio.sleep(pause)
            finally:
                call.cancel()

    async def chat(self, request: ChatRequest) -> AsyncIterator[ChatOutput]:
        call = self._call_chat(request)
        try:
            async for output in call:
                yield output
        finally:
            call.cancel()

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
