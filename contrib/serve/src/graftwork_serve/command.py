"""`graftwork serve`."""

from __future__ import annotations

import functools
import gc
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import graftwork
from graftwork import Interrupted, RunFolder, UserError
from graftwork_serve.limits import Limits
from graftwork_serve.listening import is_loopback, listen, resolve, url_of

log = logging.getLogger("graftwork")


def serve(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or an index.")],
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Options of predict that apply to every request."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but a loopback address needs an API key or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. Use 0 for any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="GRAFTWORK_API_KEY", help="An API key, which clients must send as a bearer token."),
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Answer anyone, on any address, without a key.")] = False,
    checkpoint: Annotated[str, typer.Option(help="best, last, or a step.")] = "best",
    device: Annotated[str, typer.Option(help="The device to run on. See `graftwork list devices`.")] = "auto",
    precision: Annotated[
        str,
        typer.Option(help="fp32, bf16, fp16 or int8. With auto, a GPU uses its fast precision and a CPU uses fp32."),
    ] = "auto",
    rerank: Annotated[
        str | None, typer.Option(help="For an index: the cross-encoder or rerank run that reranks the hits.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option("--run", help="For an index: its model or run, if the index cannot find it.")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="The most rows in one batch. The default is 64, or 8 for speech.")
    ] = None,
    max_queue: Annotated[
        int | None,
        typer.Option(min=1, help="The most rows that may wait in the queue. The default is 2048, or 64 for speech."),
    ] = None,
    max_chars: Annotated[
        int | None,
        typer.Option(min=1, help="The most characters in one text. The default is 32768, or 4096 for speech."),
    ] = None,
    max_body: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most bytes in one request. The default is 2 MiB, or 8 MiB for tasks that take files."
        ),
    ] = None,
    max_answer: Annotated[
        int | None,
        typer.Option(min=1, help="The most bytes of files, audio or hits in one response. The default is 128 MiB."),
    ] = None,
    max_seconds: Annotated[
        float | None,
        typer.Option(min=0.001, help="How many seconds the model may spend on one request. The default is 600."),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(min=1, max=86400, help="How many seconds the server may take to exit after SIGTERM or Ctrl-C."),
    ] = 8,
) -> None:
    """Serve a run's predictions or an index's search over HTTP. The address is printed once the server is ready."""
    searchers = () if (run / "run.json").exists() or not run.is_dir() else graftwork.components("searcher").values()
    searcher = next((each for each in searchers if each.opens(run)), None)
    if searcher is None:
        RunFolder(run).manifest()
        if rerank:
            raise UserError(f"--rerank: it orders an index's hits, and {run} is a run. Leave it out.")
        if model:
            raise UserError(f"--run: it says where an index's model is, and {run} is a run. Leave it out.")
    elif options or checkpoint != "best":
        raise UserError(f"{(options or ['--checkpoint'])[0]}: that is for a run, and {run} is an index. Leave it out.")
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise UserError("--api-key: a key is ASCII text without spaces, and not empty. Choose another.")
    if api_key and no_auth:
        raise UserError("--no-auth: there is an API key too, from --api-key or GRAFTWORK_API_KEY. Keep one of them.")
    address = resolve(host, port)
    if not (is_loopback(address.ip) or api_key or no_auth):
        raise UserError(
            f"--host {host}: other machines can reach this address. Set a key in GRAFTWORK_API_KEY or with "
            "--api-key, or pass --no-auth to answer anyone."
        )

    with listen(address) as listener:  # first, so that a port in use is reported before a model is loaded
        from graftwork_serve.app import build_app
        from graftwork_serve.searching import SearchService
        from graftwork_serve.server import Server
        from graftwork_serve.service import Service

        chosen = {"batch": max_batch, "queue": max_queue, "chars": max_chars, "body": max_body}
        limits = functools.partial(Limits.of, **chosen, answer=max_answer, seconds=max_seconds)
        service: Service | SearchService
        if searcher:
            moved = {"run": model} if model else {}
            opened = searcher(run, device=device, precision=precision, rerank=rerank, **moved)
            service, served = SearchService(opened, run, limits("values"), bool(rerank)), str(run)
        else:
            loaded = graftwork.load(run, checkpoint=checkpoint, device=device, precision=precision)
            service = Service(loaded, options or [], limits(loaded.task.output, bool(loaded.task.file_fields)))
            served = f"{run} at step {loaded.step}"
        with service:
            server = Server(build_app(service, api_key, local_only=not (api_key or no_auth)), service, grace)
            url = url_of(listener)
            log.info("Serving %s. The routes are described at %s/docs.", served, url)
            if isinstance(service, Service) and service.has_sides:
                log.info('Ask for the model "%s:document" or "%s:query".', service.name, service.name)
            _tune_interpreter()
            print(url, flush=True)
            server.run([listener])
        server.confirm_stopped()
    if server.signal:
        raise Interrupted(server.signal)


def _tune_interpreter() -> None:
    """These changes last for the rest of the process, which is fine since the command owns it."""
    gc.freeze()  # or parsing a large body sets off collections that each walk through all of torch
    sys.setswitchinterval(0.0002)  # while the event loop is busy, the model waits this long after every operation
