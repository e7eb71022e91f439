"""The routes that every task has."""

import base64
import importlib.metadata
import re
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from graftwork_serve import compatible
from graftwork_serve.guard import Guard
from graftwork_serve.limits import Refusal
from graftwork_serve.responses import error_response, json_response
from graftwork_serve.schemas import Error, Predictions, PredictRequest
from graftwork_serve.service import Service

_REFUSALS = {413: "The body is too large.", 422: "The input cannot be used.", 429: "The queue is full."}
_MOST_PROBLEMS = 5


def build_app(service: Service, api_key: str | None, local_only: bool) -> FastAPI:
    version = importlib.metadata.version("graftwork-serve")
    app = FastAPI(title="graftwork", version=version, description=_description(service), redoc_url=None)
    app.add_middleware(Guard, limits=service.limits, api_key=api_key, local_only=local_only)
    for kind in (Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    # The guard checks the key. This only gives the docs a place to enter it.
    router = APIRouter(
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else [],
        responses={status: {"model": Error, "description": text} for status, text in _REFUSALS.items()},
    )

    @app.get("/health")
    async def health() -> Response:
        """Answers once the model is loaded, and while it works. `waiting` counts the rows in the queue."""
        about = {"task": service.task_name, "output": service.run.task.output, "step": service.run.step}
        return json_response({"status": "ok", **about, "waiting": service.batcher.waiting})

    @router.post("/predict", response_model=Predictions)
    async def predict(asked: PredictRequest, request: Request) -> Response:
        """What `graftwork predict` gives for each row."""
        if (asked.text is None) == (asked.rows is None):
            raise Refusal('Give either "text" or "rows".')
        rows: list[Any] = [asked.text] if asked.rows is None else asked.rows
        outputs = [
            {
                "values": dict(output.values),
                "files": {suffix: base64.b64encode(c) for suffix, c in output.files.items()},
            }
            for output in await service.predict(request, rows, asked.options)
        ]
        return json_response({"outputs": outputs})

    compatible.add_routes(router, service)
    app.include_router(router)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(_explain(error), 422)
    if isinstance(error, HTTPException):
        response = error_response(f"{error.detail}. The routes are described at /docs.", error.status_code)
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, Refusal)
    return error_response(str(error), error.status)


def _explain(error: RequestValidationError) -> str:
    """A line for each field. pydantic reports every member of a union apart, under the member's name."""
    causes: dict[str, dict[str, None]] = {}
    for problem in error.errors()[:100]:
        path = [str(part) for part in problem["loc"][1:]]
        where = ".".join(path[:2] if path[:1] in (["options"], ["rows"]) else path[:1]) or "the body"
        unknown = 'there is no such field; options of predict go in "options"'
        cause = unknown if problem["type"] == "extra_forbidden" else problem["msg"]
        causes.setdefault(where, {})[re.sub("^Input should be ", "it should be ", cause)] = None
    return "\n".join(f"{where}: {', or '.join(each)}." for where, each in list(causes.items())[:_MOST_PROBLEMS])


def _description(service: Service) -> str:
    options = "".join(f"\n- `{name}`: {meaning}" for name, meaning in service.options.open.items()) or " none."
    limits = service.limits
    return (
        f"A run of the task `{service.task_name}`. A request holds at most {limits.body:,} bytes and {limits.queue:,} "
        f"rows, and a text {limits.chars:,} characters.\n\nOptions that a request may set:{options}"
    )
