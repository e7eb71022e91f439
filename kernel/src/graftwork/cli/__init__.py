"""The command line. Each command imports what it needs when it runs, so `list` and `--help` load no torch."""

from __future__ import annotations

import errno
import functools
import io
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from graftwork import host
from graftwork.cli import catalogue, doctor, install, scaffold, training, using
from graftwork.errors import Interrupted, UserError, WorkerError, suggest
from graftwork.first_party import package_offering
from graftwork.progress import printable, show_messages
from graftwork.registry import get_registry, kernel_version
from graftwork.settings.schema import TrainSettings
from graftwork.unpackaged import register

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
    "install": install.install,
    "new": scaffold.new,
    "doctor": doctor.doctor,
}
_STYLE: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_PLUGIN_FILES = "GRAFTWORK_PLUGIN_FILES"
"""Hands --plugin on to the commands that a command starts."""
_TEXT_OPTIONS = ("--text", "--data", "--val", "--out", "--base", "--input", "--config")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit 0: done. 2: the user can fix it. 130 or 143: stopped by a signal, and saved."""
    if arguments is None:  # as a program, not called by one
        host.is_ours, arguments = True, sys.argv[1:]
        show_messages()
        if isinstance(sys.stdout, io.TextIOWrapper):  # results in a file are UTF-8, whatever the locale
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    rest, plugins, debug = _take_global_options(arguments)
    try:
        with host.as_guest():
            plugins = list(filter(None, [*os.environ.get(_PLUGIN_FILES, "").split(os.pathsep), *plugins]))
            os.environ[_PLUGIN_FILES] = os.pathsep.join(map(os.path.abspath, plugins))
            for plugin in plugins:
                register(plugin)
            _require_command(rest)
            _application(_taken_over(rest))(rest or ["--help"], prog_name="graftwork")
    except (UserError, WorkerError) as error:
        if debug:
            traceback.print_exc()
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _take_global_options(arguments: Sequence[str]) -> tuple[list[str], list[str], bool]:
    """`--debug` and `--plugin` may appear anywhere, and also work for plugins' commands."""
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
    """Answers `--speaker theo` with `speaker=…`, where the command takes settings; and refuses a repeated flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            given = self.make_parser(ctx).parse_args(list(args))[2]
            for parameter in given:
                if given.count(parameter) > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                    fix = (
                        " Join the files, or name them with a pattern: --data 'part-*.csv'."
                        if parameter.name == "data"
                        else ""
                    )
                    raise UserError(f"it is given twice, and only one could count.{fix}", place=parameter.opts[0])
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class
            flag = getattr(error, "option_name", "") if type(error).__name__ == "NoSuchOption" else ""
            if not flag.startswith("--") or not any("KEY=VALUE" in (p.metavar or "") for p in self.params):
                raise
            key = flag[2:].replace("-", "_")
            key = f"train.{key}" if key in TrainSettings.model_fields else key
            flags = [option for parameter in self.params for option in parameter.opts if option.startswith("--")]
            raise UserError(
                f"{flag}: there is no such flag. {suggest(flag, flags)}\n"
                f"A setting is written without dashes, as {key}=VALUE; `graftwork show NAME` lists them."
            ) from error


def _require_command(arguments: list[str]) -> None:
    """Typer would answer a first-party command that is not installed with the nearest other name."""
    if arguments and package_offering(arguments[0], "command"):
        get_registry().find("command", arguments[0])


def _taken_over(arguments: list[str]) -> dict[str, Callable[..., None]]:
    """A plugin's own `evaluate` or `export`, if the command is given a folder of its kind in place of a run."""
    if arguments[:1] not in (["evaluate"], ["export"]):
        return {}
    folders = (Path(now) for before, now in itertools.pairwise(arguments) if before not in _TEXT_OPTIONS)
    answers = (get_registry().hook.graftwork_command_for(name=arguments[0], folder=folder) for folder in folders)
    return next(({arguments[0]: command} for command in answers if command), {})


def _application(taken_over: dict[str, Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(**_STYLE)
    app.callback(invoke_without_command=True)(_about)
    for name, command in (_COMMANDS | taken_over).items():
        app.command(name, cls=_Command)(_with_exit_codes(command))
    for offer in get_registry().of_kind("command"):
        if offer.component.name not in _COMMANDS:
            passing_on = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
            app.command(
                offer.component.name, help=offer.component.summary, add_help_option=False, context_settings=passing_on
            )(_run_plugin_command)
    return app


def _about(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train and fine-tune PyTorch models. Tasks, adapters and optimizers come from plugins.

    Every command also takes --plugin FILE.py, to use a plugin without packaging it, and --debug, to see tracebacks.
    """
    if version:
        print(f"graftwork {kernel_version()}")
        raise typer.Exit


def _run_plugin_command(context: typer.Context) -> None:
    name, app = context.info_name or "", typer.Typer(**_STYLE)
    app.command(cls=_Command)(_with_exit_codes(get_registry().find("command", name).load()))
    app(context.args, prog_name=f"graftwork {name}")


def _with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    """Typer would answer every KeyboardInterrupt with 130, and a closed pipe with 1."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
            sys.stdout.flush()
        except Interrupted as stop:
            sys.exit(128 + stop.signal)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
                raise
            if host.is_ours and not error.filename:  # or Python would try the rest again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if error.errno == errno.EPIPE:  # as after `| head`
                sys.exit(141)
            cause = f"{error.strerror}. Free some space, or check the permissions."
            raise UserError(cause, place=str(error.filename or "Writing the results")) from error

    return run
