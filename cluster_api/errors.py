"""Errors that a user can act on."""

from cluster_api.proto.generation_pb2 import FINISH_ERROR, Error, Output


class UserError(Exception):
    """The command prints this one line, with no traceback, and exits non-zero."""


def error_output(
    request_id: str, code: "Error.Code.ValueType", message: str, retry_after_seconds: float = 0.0
) -> Output:
    error = Error(code=code, message=message, retry_after_seconds=retry_after_seconds)
    return Output(request_id=request_id, finish=FINISH_ERROR, error=error)
