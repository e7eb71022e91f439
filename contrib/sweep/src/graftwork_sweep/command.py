"""`graftwork sweep`."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from graftwork import OutputFolder, UserError
from graftwork_sweep import results
from graftwork_sweep.axes import read_arguments
from graftwork_sweep.ledger import FILE, Ledger
from graftwork_sweep.plan import Plan
from graftwork_sweep.sweeper import Sweeper

log = logging.getLogger("graftwork")


def sweep(
    task: Annotated[str, typer.Argument(metavar="TASK", help="The task to train. See `graftwork list tasks`.")],
    data: Annotated[Path, typer.Option(help="As for train.")],
    out: Annotated[Path, typer.Option(help="A folder for the trials: a new one, or that of a sweep to continue.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUES...",
            help="The values to try, written as a,b,c or range(1,5) or tag(log,interval(1e-5,1e-3)). A single value "
            "applies to every trial.",
        ),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Search with Optuna for this many trials, instead of trying a whole grid.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the search. The trials themselves use train.seed.")] = 0,
    val: Annotated[Path | None, typer.Option(help="As for train.")] = None,
    base: Annotated[str | None, typer.Option(help="As for train.")] = None,
    preset: Annotated[str | None, typer.Option(help="As for train.")] = None,
    config: Annotated[list[Path] | None, typer.Option(help="As for train.")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="As for train.")] = False,
    follow_links: Annotated[bool, typer.Option("--follow-links", help="As for train.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ranking as JSON.")] = False,
) -> None:
    """Train a run for each combination of settings, or search them, and rank the runs.

    The same command continues a sweep that was interrupted.
    """
    fixed, axes = read_arguments(settings or [])
    if not axes:
        raise UserError("No setting varies. Give some values to try, such as optimizer.lr=1e-4,3e-4.")
    if follow_links:
        fixed["train.follow_links"] = "true"
    plan = Plan(task, data, val, base, preset, config or [], skip_bad, fixed, axes, seed if trials else None)
    plan.require_inputs()
    plan, points = (plan.for_search(), {}) if trials else (plan, plan.grid())

    with OutputFolder(out, "sweep", marker=FILE) as output:
        try:
            sweeper = Sweeper(plan, Ledger(output, plan.identity()))
            ranking = results.rank(sweeper.search(trials) if trials else sweeper.grid(points))
        except KeyboardInterrupt:
            log.info("The sweep is stopped. The same command continues it.")
            raise
    failed = [result for _, result in ranking if result.status == "failed"]
    if 0 < len(failed) < len(ranking):
        log.warning("%d of %d trials failed; their .log files are in %s.", len(failed), len(ranking), out)
    print(json.dumps(results.as_json(ranking)) if as_json else results.as_table(ranking))
    if len(failed) == len(ranking):
        raise UserError(f"Every trial failed; their .log files are in {out}. The first: {failed[0].error}")
