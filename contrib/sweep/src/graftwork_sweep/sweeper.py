"""Runs the trials, one after another."""

from __future__ import annotations

import functools
import logging
import math

import graftwork
from graftwork import UserError
from graftwork_sweep.launcher import Failure, Launcher
from graftwork_sweep.ledger import Ledger
from graftwork_sweep.plan import Plan, Point
from graftwork_sweep.results import Result, read_result

log = logging.getLogger("graftwork")


class Sweeper:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self.plan, self.ledger, self.launcher = plan, ledger, Launcher(ledger.folder)

    def grid(self, points: dict[str, Point]) -> list[Result]:
        self.ledger.add(points)
        return self._continue(list(points), len(points))

    def search(self, count: int) -> list[Result]:
        from graftwork_sweep.search import propose

        trials = self.ledger.trials
        results = self._continue(list(trials), max(count, len(trials)))
        while len(trials) < count:
            point = propose(self.plan, [(t.point, r.cost) for t, r in zip(trials.values(), results, strict=True)])
            if point is None:
                log.info("After %d trials, the search finds no settings that it has not tried.", len(trials))
                break
            name = f"trial-{len(trials) + 1:03}"
            self.ledger.add({name: point})
            results.append(self._turn(name, f"{len(trials)} of {count}", may_continue=True))
        return results

    def _continue(self, names: list[str], count: int) -> list[Result]:
        results = [self._result(name) for name in names]
        # Under train.minutes no trial gets more time until all have had as much, or the ranking would be unfair.
        turns = [self.ledger.trials[r.run.name].turns for r in results if r.status in ("waiting", "paused")]
        fewest = min(turns, default=math.inf) if len(names) == count else 0
        if finished := sum(result.status == "finished" for result in results):
            log.info("%d of %d trials are finished already.", finished, count)
        for position, name in enumerate(names):
            if (status := results[position].status) != "finished":
                may_continue = status == "failed" or self.ledger.trials[name].turns <= fewest
                results[position] = self._turn(name, f"{position + 1} of {count}", may_continue)
        return results

    def _turn(self, name: str, position: str, may_continue: bool) -> Result:
        trial, run = self.ledger.trials[name], self.ledger.folder / name
        heading = " ".join(f"{key}={value}" for key, value in self.plan.effective(trial.point).items())
        failure: Failure | None
        try:
            minutes = self.plan.resolve(trial.point)["train"]["minutes"]
        except UserError as error:  # a search may draw values that are each valid, but not together
            failure = Failure(str(error).splitlines()[0], f"{error}\n")
        else:
            if minutes and not may_continue:
                return self._result(name)
            log.info("Trial %s: %s", position, heading)
            resume = functools.partial(graftwork.resume, run, settings={"train.minutes": minutes})
            started = (run / "run.json").exists()
            failure = self.launcher.run(resume if started else self.plan.trial(trial.point, run))

        trial.error = failure.cause if failure else None
        if not failure and minutes:
            trial.turns += 1
        self.ledger.save()
        if failure:
            log.warning("Trial %s (%s) failed: %s", position, heading, failure.cause)
        self.ledger.keep_messages(name, failure.messages if failure else None)
        return self._result(name)

    def _result(self, name: str) -> Result:
        trial = self.ledger.trials[name]
        return read_result(self.ledger.folder / name, trial, self.plan.effective(trial.point))
