"""The server's limits, named as the command's flags are."""

from typing import NamedTuple


class Limits(NamedTuple):
    """A prompt's limit is not here: it is the engine's `max_context`.

    `max_queue` counts sequences beyond those that the engine's batch holds, and `max_choices`
    those of one request. `reply_tokens` bounds a chat reply whose request sets no length. A client
    may take `client_timeout` seconds to send or take each piece of data, and open requests get
    `drain_timeout` seconds at a shutdown.
    """

    max_body_bytes: int = 16 * 2**20
    max_choices: int = 128
    max_queue: int = 1024
    reply_tokens: int = 1024
    client_timeout: float = 30.0
    drain_timeout: float = 60.0
