"""The routes."""

import hmac

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from longreach.serve.bodies import ChatBody, CompletionBody
from longreach.serve.errors import ApiError
from longreach.serve.exchange import Exchange, json_response
from longreach.serve.service import Service


def build_app(service: Service, api_key: str | None) -> FastAPI:
    """Routes under /v1 need the key, if there is one. Probes and scrapers do not."""

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), (api_key or "").encode())
        if api_key is not None and not (right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    app = FastAPI(openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/completions")
    async def completions() -> Response:
        return Exchange(service, CompletionBody)

    @v1.post("/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, ChatBody)

    @v1.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [service.card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_name(name)
        return json_response(service.card)

    @app.get("/health")
    async def health() -> Response:
        service.require_ready()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(service.worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return json_response(error.body, error.status)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return await refuse(request, ApiError(error.status_code, message))

    app.include_router(v1)
    return app
