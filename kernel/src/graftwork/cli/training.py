"""`train`, `resume`, `check` and `demo`."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer

import graftwork
from graftwork.cli import options
from graftwork.errors import UserError
from graftwork.progress import duration, readable_size
from graftwork.registry import get_registry
from graftwork.unpackaged import plugin_options


def train(
    task: options.Task,
    data: options.SeveralData,
    overrides: options.Overrides = None,
    val: options.Val = None,
    out: options.Out = None,
    base: options.Base = None,
    preset: options.Preset = None,
    config: options.Config = None,
    skip_bad: options.SkipBad = False,
    follow_links: options.FollowLinks = False,
) -> None:
    """Train a task on your data, and print the run's folder."""
    get_registry().find("task", task)  # before torch is imported
    run = graftwork.train(
        task,
        data,
        val=val,
        out=out,
        base=base,
        preset=preset,
        config=config,
        settings=_with_flags(overrides, follow_links),
        skip_bad=skip_bad,
    )
    print(run.path)


def resume(
    run: options.Run,
    overrides: options.Overrides = None,
    data: Annotated[list[Path] | None, typer.Option(help="Where the data is now, if it has moved.")] = None,
    val: Annotated[Path | None, typer.Option(help="Where the validation data is now, if it has moved.")] = None,
    base: options.MovedBase = None,
    follow_links: options.FollowLinks = False,
) -> None:
    """Continue a run from its last checkpoint."""
    print(
        graftwork.resume(run, data=data or None, val=val, base=base, settings=_with_flags(overrides, follow_links)).path
    )


def check(
    task: options.Task,
    data: options.SeveralData,
    overrides: options.Overrides = None,
    val: options.Val = None,
    base: options.Base = None,
    preset: options.Preset = None,
    config: options.Config = None,
    skip_bad: options.SkipBad = False,
    follow_links: options.FollowLinks = False,
    data_only: Annotated[
        bool, typer.Option("--data-only", help="Only read, validate and fingerprint the data.")
    ] = False,
    as_json: options.Json = False,
    out: Annotated[
        Path | None, typer.Option(help="Check that this folder could be used for the run. Nothing is written.")
    ] = None,
) -> None:
    """Test a job by reading all its data and taking a real step."""
    from graftwork.run.folder import refuse_occupied

    if out:
        refuse_occupied(out)
    found = graftwork.check(
        task,
        data,
        val=val,
        base=base,
        preset=preset,
        config=config,
        settings=_with_flags(overrides, follow_links),
        skip_bad=skip_bad,
        data_only=data_only,
    )
    if as_json:
        options.print_json(found)
        return
    rows = [
        ("Examples", ", ".join(f"{count:,} {split}" for split, count in found["examples"].items())),
        ("Fingerprint", found["fingerprint"]),
        ("Duplicates", f"{found['duplicates']:,} in train; {found['in_train_and_val']:,} in both train and val"),
    ]
    if not data_only:
        rows.append(("Lengths", ", ".join(f"{name} {value:,}" for name, value in found["lengths"].items())))
        rows += [(f"Example {number}", text) for number, text in enumerate(found["shown"], start=1)]
        if found["needed_memory_bytes"]:
            has = f", of {readable_size(found['device_memory_bytes'])}" if found["device_memory_bytes"] else ""
            rows.append(("Memory", f"{readable_size(found['needed_memory_bytes'])} for weights and optimizer{has}"))
        if found["loss"] is None:
            rows.append(("Step", "not tried: the model fits only when it is sharded"))
        else:
            rows.append(("Loss", f"{found['loss']:.4f} on the longest batch"))
            if found["peak_memory_bytes"]:
                rows.append(("Peak memory", readable_size(found["peak_memory_bytes"])))
            time = f"{duration(found['estimated_seconds'])} for {found['steps']:,} steps, without evaluations"
            rows.append(("Estimated time", time))
    options.print_table(rows)


def demo(
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="By default, the first installed task.")] = None,
    overrides: options.Overrides = None,
    out: options.Out = None,
) -> None:
    """Train a task on its sample data, and show the result."""
    from graftwork.cli.predictions import write_predictions
    from graftwork.run.folder import refuse_occupied
    from graftwork.settings.layers import to_layer
    from graftwork.training import start
    from graftwork.training.request import Request

    if task and "=" in task:
        overrides = [task, *(overrides or [])]
        task = None
    ranked = get_registry().ranked("task")
    if not task and not ranked:
        raise UserError("No task is installed. `graftwork list tasks` says how to get one.")
    name = task or ranked[0].component.name
    task_class = graftwork.component("task", name)
    if out:
        refuse_occupied(out)
    sample = _write_sample(task_class, name)
    layers = [to_layer(sample.settings), to_layer(overrides)]
    run = graftwork.load(start.train(Request(name, sample.data, None, sample.base, sample.preset, layers, False), out))

    monitor, dataset = run.manifest()["monitor"]["name"], run.dataset(sample.data)
    before, after = (
        run._measure(model, dataset, run._context(None, final=False)).metrics for model in (run._load(False), run.model)
    )
    print(f"\n{monitor}: {before[monitor]:.4f} before training, {after[monitor]:.4f} after")
    lines = list(run.task.demonstrate(run, sample))
    if lines:
        print("\n".join(["", *lines]))
    elif sample.rows:
        write_predictions(run, sample.rows, None, run.path / "demo" if run.task.output == "audio" else None)

    path, plugins = shlex.quote(str(run.path)), plugin_options()
    print(f"\nNext:\n  graftwork evaluate {path} --data {shlex.quote(str(sample.data))}{plugins}")
    if sample.rows:
        row, option_names = sample.rows[0], task_class.PredictOptions.model_fields
        words = ["--text", row["text"]] if "text" in row else ["--input", "YOUR_ROWS"]
        words += [f"{key}={value}" for key, value in row.items() if key in option_names]
        print(f"  graftwork predict {path} {shlex.join(words)}{plugins}")
    # Suggest the demo's preset and adapter too, since the task's defaults may need a GPU.
    recipe = ["--base", sample.base] if sample.base else []
    recipe += ["--preset", sample.preset] if sample.preset else []
    recipe += [f"adapter={sample.settings['adapter']}"] if "adapter" in sample.settings else []
    print(f"  graftwork show {name}{plugins}")
    print(f"  graftwork {shlex.join(['train', name, '--data', 'YOUR_DATA', *recipe])}{plugins}")


def _write_sample(task_class: type[graftwork.Task], name: str) -> graftwork.Sample:
    """Write the sample data into the cache, where `resume` and the commands that `demo` suggests can find it."""
    from graftwork.data.unpacked import cache_root
    from graftwork.run import files, outputs

    for number in itertools.count(1):
        path = cache_root() / "samples" / (name if number == 1 else f"{name}-{number}")
        with outputs.OutputFolder(path, "demo", shared=True, wait=True) as folder:
            folder.remove(list(folder.names))
            if not outputs.is_empty(path):
                continue  # it holds files of the user's
            try:
                return task_class.sample(path)
            finally:
                folder.adopt({file: files.hash_path(path / file) for file in files.visible_files(path)})
    raise AssertionError("unreachable")


def _with_flags(overrides: list[str] | None, follow_links: bool) -> list[str]:
    return [*(overrides or []), *(["train.follow_links=true"] if follow_links else [])]
