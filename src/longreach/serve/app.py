"""The routes."""

import hmac
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from longreach.serve.bodies import ChatBody, CompletionBody
from longreach.serve.errors import ApiError
from longreach.serve.exchange import Exchange, json_response
from longreach.serve.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(service: Service, api_key: str | None) -> FastAPI:
    """Routes under /v1 need the key, if there is one. Probes and scrapers do not.

    Endpoints are plain functions of the request. FastAPI's injection of parameters would take a
    tenth of the time that the server spends on a request.
    """

    async def completions(request: Request) -> Response:
        return Exchange(service, CompletionBody)

    async def chat_completions(request: Request) -> Response:
        return Exchange(service, ChatBody)

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [service.card]})

    async def model(request: Request) -> Response:
        service.require_name(request.path_params["name"])
        return json_response(service.card)

    async def health(request: Request) -> Response:
        service.require_ready()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = generate_latest(service.worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(
        openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _no_route}
    )
    for method, path, endpoint in (
        ("POST", "/v1/completions", _guarded(completions, api_key)),
        ("POST", "/v1/chat/completions", _guarded(chat_completions, api_key)),
        ("GET", "/v1/models", _guarded(models, api_key)),
        ("GET", "/v1/models/{name:path}", _guarded(model, api_key)),
        ("GET", "/health", health),
        ("GET", "/metrics", metrics),
    ):
        app.add_route(path, endpoint, [method])
    return app


def _guarded(endpoint: Endpoint, api_key: str | None) -> Endpoint:
    if api_key is None:
        return endpoint

    async def with_key(request: Request) -> Response:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not (right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return await endpoint(request)

    return with_key


async def _refuse(request: Request, error: ApiError) -> Response:
    return json_response(error.body, error.status)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return await _refuse(request, ApiError(error.status_code, message))
