"""The FastAPI application, and the routes that every task has."""

import base64
import importlib.metadata
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from graftwork import Output, UserError, components
from graftwork_serve import cohere, compatible
from graftwork_serve.guard import Guard
from graftwork_serve.limits import Refusal, TaskRefusal
from graftwork_serve.responses import error_response, json_response, response_of, to_json
from graftwork_serve.schemas import Error, Predictions, PredictRequest
from graftwork_serve.searching import SearchService, add_search
from graftwork_serve.service import Service
from graftwork_serve.transcription import add_transcription

_REFUSALS = {413: "The body is too large.", 422: "The input cannot be used.", 429: "The queue is full."}
_MAX_PROBLEMS = 5
STALLED_SECONDS = 30.0
"""A task that runs this long without calling a module cannot be paused, and is blocking every other request."""


def build_app(service: Service | SearchService, api_key: str | None, local_only: bool) -> FastAPI:
    version = importlib.metadata.version("graftwork-serve")
    limits = service.limits
    description = (
        f"{service.description}\n\nA request holds at most {limits.body:,} bytes and {limits.queue:,} rows, "
        f"and a text {limits.chars:,} characters."
    )
    app = FastAPI(title="graftwork", version=version, description=description, redoc_url=None)
    app.add_middleware(Guard, limits=limits, api_key=api_key, local_only=local_only)
    for kind in (UserError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    # The guard checks the key. This only gives the docs a place to enter it.
    router = APIRouter(
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else [],
        responses={status: {"model": Error, "description": text} for status, text in _REFUSALS.items()},
    )

    @app.get("/health")
    async def health() -> Response:
        """Report whether the server can answer, and how many rows are `waiting` and `running`."""
        about = service.about | {"waiting": service.batcher.waiting, "running": service.batcher.running}
        if service.batcher.seconds_of_this_turn > STALLED_SECONDS:
            return json_response({"status": "stalled", **about}, 503)
        if reason := await service.fault():
            return json_response({"status": "unavailable", "reason": reason, **about}, 503)
        return json_response({"status": "ok", **about})

    if service.embeds:
        compatible.add_embeddings(router, service)
        cohere.add_embed(router, service)
    if service.reranks:
        cohere.add_rerank(router, service)
    if isinstance(service, SearchService):
        add_search(router, service)
    else:
        _add_routes_of_a_run(router, service)
    if any(getattr(route, "path", "").startswith("/v1/") for route in router.routes):
        compatible.add_models(router, service)
    app.include_router(router)
    return app


def _add_routes_of_a_run(router: APIRouter, service: Service) -> None:
    @router.post("/predict", response_model=Predictions)
    async def predict(asked: PredictRequest, request: Request) -> Response:
        """Return what `graftwork predict` gives for each row."""
        if (asked.text is None) == (asked.rows is None):
            raise Refusal('Give either "text" or "rows".')
        rows: list[Any] = [asked.text] if asked.rows is None else asked.rows
        outputs = await service.predict(request, rows, asked.options)
        return response_of(_as_json(outputs), "application/json")

    if service.run.task.output == "audio":
        from graftwork_serve.speech import add_speech  # only then are the audio libraries imported

        add_speech(router, service)
    if "audio" in service.run.task.file_fields:
        add_transcription(router, service)
    for add_routes in components("route").values():
        add_routes(router, service)


def _as_json(outputs: list[Output]) -> list[bytes]:
    """Encode the outputs in pieces, emptying the list on the way so that long audio is not in memory twice."""
    parts = [b'{"outputs":[']
    while outputs:
        output = outputs.pop(0)
        files = {suffix: base64.b64encode(content) for suffix, content in output.files.items()}
        parts.append(to_json({"values": dict(output.values), "files": files}))
        parts.append(b"," if outputs else b"]}")
    return parts


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        has_options = request.url.path in ("/predict", "/v1/embeddings", "/v1/audio/speech")
        hint = 'options of predict go in "options"' if has_options else "/docs lists those of this route"
        return error_response(_explain(error, hint), 422)
    if isinstance(error, HTTPException):
        response = error_response(f"{error.detail}. The routes are described at /docs.", error.status_code)
        response.headers.update(error.headers or {})
        return response
    refusal = error if isinstance(error, Refusal) else TaskRefusal(str(error))
    return error_response(str(refusal), refusal.status)


def _explain(error: RequestValidationError, hint: str) -> str:
    """One line for each invalid field. pydantic reports a separate error for each type of a union, so merge them."""
    causes: dict[str, list[str]] = {}
    # A list that is too long also fails as each other type of its union, and those errors would bury the cause.
    too_long = [problem for problem in error.errors() if problem["type"] == "too_long"]
    for problem in too_long or error.errors():
        path = [str(part) for part in problem["loc"][1:]] or ["the body"]
        where = ".".join(path[:2]) if path[0] in ("options", "rows") else path[0]
        cause = problem["msg"].replace("Input should be ", "it should be ")
        if problem["type"] == "too_long":
            cause = f"it has over {problem['ctx']['max_length']:,} entries. Give fewer"
        elif problem["type"] == "extra_forbidden":
            cause = f"there is no such field; {hint}"
        if cause not in causes.setdefault(where, []):
            causes[where].append(cause)
    return "\n".join(f"{where}: {', or '.join(each)}." for where, each in list(causes.items())[:_MAX_PROBLEMS])
