"""What the server refuses, and how it says so."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from longreach.spec.schema import Record


class Limits(Record):
    """The prompt's limit is the engine's `max_context`.

    `queue` counts sequences beyond those that the engine's batch holds, and `choices` those of one
    request. `reply_tokens` is the length of a chat reply whose request sets none. A client may take
    `patience` seconds to send or take each piece of data, and a shutdown waits `drain` seconds.
    """

    body_bytes: PositiveInt = 16 * 2**20
    choices: PositiveInt = 128
    queue: NonNegativeInt = 1024
    reply_tokens: PositiveInt = 1024
    patience: PositiveFloat = 30.0
    drain: PositiveFloat = 60.0


_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An answer in OpenAI's error shape."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
