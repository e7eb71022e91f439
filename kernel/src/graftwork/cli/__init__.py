"""The command line. Each command imports what it needs when it runs, so `list` and `--help` load no torch."""

from __future__ import annotations

import functools
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from graftwork.cli import catalogue, doctor, scaffold, training, using
from graftwork.errors import Interrupted, UserError, WorkerError, suggest
from graftwork.progress import show_messages
from graftwork.registry import get_registry, kernel_version, register
from graftwork.settings import TrainSettings

_COMMANDS: dict[str, Callable[..., None]] = {
    "list": catalogue.list_components,
    "show": catalogue.show,
    "demo": training.demo,
    "check": training.check,
    "train": training.train,
    "resume": training.resume,
    "evaluate": using.evaluate,
    "predict": using.predict,
    "export": using.export,
    "new": scaffold.new,
    "doctor": doctor.doctor,
}
_STYLE: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_PLUGIN_FILES = "GRAFTWORK_PLUGIN_FILES"
"""Hands --plugin on to the commands that a command starts."""
_TEXT_OPTIONS = ("--text", "--data", "--val", "--out", "--base", "--input", "--config")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit 0: done. 2: the user can mend it. 130 or 143: stopped by a signal, and saved."""
    rest, plugins, debug = _take_global_options(sys.argv[1:] if arguments is None else arguments)
    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # results in a file are UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    inherited, os.environ[_PLUGIN_FILES] = os.environ.get(_PLUGIN_FILES, ""), ""
    try:
        for plugin in filter(None, [*inherited.split(os.pathsep), *plugins]):
            register(plugin)
            os.environ[_PLUGIN_FILES] += os.path.abspath(plugin) + os.pathsep
        _application()(rest or ["--help"], prog_name="graftwork")
    except (UserError, WorkerError) as error:
        if debug:
            traceback.print_exc()
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    finally:
        os.environ[_PLUGIN_FILES] = inherited


def _take_global_options(arguments: Sequence[str]) -> tuple[list[str], list[str], bool]:
    """`--debug` and `--plugin` may stand anywhere, and serve plugins' commands too."""
    rest, plugins, debug = [], [], False
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--debug":
            debug = True
        elif argument == "--plugin" or argument.startswith("--plugin="):
            plugins.append(argument[9:] or next(remaining, ""))
        elif argument == "--":
            rest += [argument, *remaining]
        else:
            rest.append(argument)
            if argument in _TEXT_OPTIONS and (value := next(remaining, None)) is not None:
                rest.append(value)
    return rest, plugins, debug


class _Command(TyperCommand):
    """Answers `--speaker theo` with `speaker=…`, where the command takes settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class
            flag = getattr(error, "option_name", "") if type(error).__name__ == "NoSuchOption" else ""
            if not flag.startswith("--") or not any("KEY=VALUE" in (p.metavar or "") for p in self.params):
                raise
            key = flag[2:].replace("-", "_")
            flags = [option for parameter in self.params for option in parameter.opts if option.startswith("--")]
            raise UserError(
                f"{flag}: there is no such flag. {suggest(flag, flags)}\n"
                f"A setting is written without dashes, as {'train.' * (key in TrainSettings.model_fields)}{key}=VALUE; "
                "`graftwork show NAME` lists them."
            ) from error


def _application() -> typer.Typer:
    app = typer.Typer(**_STYLE)
    app.callback(invoke_without_command=True)(_about)
    for name, command in _COMMANDS.items():
        app.command(name, cls=_Command)(_exiting_on_signal(command))
    for offer in get_registry().of_kind("command"):
        if offer.component.name not in _COMMANDS:
            passing_on = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
            app.command(
                offer.component.name, help=offer.component.summary, add_help_option=False, context_settings=passing_on
            )(_run_plugin_command)
    return app


def _about(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train anything that a plugin offers.

    Every command also takes --plugin FILE.py, to use a plugin without packaging it, and --debug, to see tracebacks.
    """
    if version:
        print(f"graftwork {kernel_version()}")
        raise typer.Exit


def _run_plugin_command(context: typer.Context) -> None:
    name, app = context.info_name or "", typer.Typer(**_STYLE)
    app.command(cls=_Command)(_exiting_on_signal(get_registry().find("command", name).load()))
    app(context.args, prog_name=f"graftwork {name}")


def _exiting_on_signal(command: Callable[..., None]) -> Callable[..., None]:
    """Typer would answer every KeyboardInterrupt with 130."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except Interrupted as stop:
            sys.exit(128 + stop.signal)

    return run
