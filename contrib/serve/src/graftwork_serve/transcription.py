"""OpenAI's route for speech recognition, for a task that reads the file field `audio` and predicts `text`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile

from graftwork_serve.guard import FORM_ROUTE
from graftwork_serve.limits import Refusal
from graftwork_serve.responses import json_response, response_of
from graftwork_serve.service import Service


def add_transcription(router: APIRouter, service: Service) -> None:
    @router.post(FORM_ROUTE)
    async def transcriptions(
        request: Request, file: UploadFile, response_format: Annotated[Literal["json", "text"], Form()] = "json"
    ) -> Response:
        """OpenAI's transcriptions. The run decides the language, and the other fields are ignored."""
        (output,) = await service.predict(request, [{"audio": await file.read()}], {})
        if "text" not in output.values:
            raise Refusal(f'The task "{service.task_name}" does not predict text. Use /predict.', 404)
        if response_format == "text":
            return response_of([output.values["text"].encode()], "text/plain; charset=utf-8")
        return json_response({"text": output.values["text"]})
