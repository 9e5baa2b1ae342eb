"""A gRPC client for Baton. Token streams go on through another router if theirs is lost."""

from baton_client.aio import AsyncClient
from baton_client.generation_pb2 import GenerateRequest, Output, Sampling
from baton_client.sync import Client
from baton_client.text_pb2 import ChatMessage, ChatOutput, ChatRequest, ChatTool, ChatToolCall

__all__ = [
    "AsyncClient",
    "ChatMessage",
    "ChatOutput",
    "ChatRequest",
    "ChatTool",
    "ChatToolCall",
    "Client",
    "GenerateRequest",
    "Output",
    "Sampling",
]
