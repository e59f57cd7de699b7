"""One model as the routes see it: its name, its limits, its queue and its worker."""

import time
from pathlib import PurePath

from longreach.api import Model
from longreach.engine import Engine
from longreach.serve.bodies import ChatBody, CompletionBody
from longreach.serve.errors import ApiError
from longreach.serve.limits import Limits
from longreach.serve.planning import Planner
from longreach.serve.replies import ChatReply, Json, Reply, TextReply
from longreach.serve.worker import Worker
from longreach.text import Spelling


class Service:
    def __init__(self, model: Model, engine: Engine, name: str, limits: Limits) -> None:
        self.name, self.limits, self.worker = name, limits, Worker(engine)
        self._planner = Planner(model, engine, limits)
        self._tokenizer, self._spelling = model.tokenizer, Spelling(model.tokenizer)
        self._free_places = engine.budget.max_batch + limits.max_queue
        self.card: Json = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "longreach",
            "max_model_len": engine.max_context,
        }

    def require_ready(self) -> None:
        if not self.worker.ready:
            raise ApiError(503, "the model is not ready: it is warming up or shutting down")

    def require_name(self, name: str) -> None:
        """The model answers to its name, and to that name's last part."""
        if name not in (self.name, PurePath(self.name).name):
            message = f"the model {name!r:.80} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def enter(self, places: int) -> None:
        """Take places in the batch or the queue behind it, one for each sequence."""
        self.require_ready()
        if places > self._free_places:
            message = f"the queue is at its limit of {self.limits.max_queue} sequences; try again"
            raise ApiError(429, message, code="queue_full")
        self._free_places -= places

    def leave(self, places: int) -> None:
        self._free_places += places

    def plan(
        self, kind: type[CompletionBody | ChatBody], raw: bytes
    ) -> tuple[CompletionBody | ChatBody, Reply]:
        """Check and tokenise a body. Safe in any thread."""
        body = kind.read(raw)
        self.require_name(body.model or self.name)
        common = (self.name, self._planner.orders(body), body.n, self._tokenizer, self._spelling)
        if isinstance(body, ChatBody):
            return body, ChatReply(*common)
        return body, TextReply(*common, echo=body.echo)
