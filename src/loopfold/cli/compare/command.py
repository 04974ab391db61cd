"""`loopfold compare` runs a study, or one for each of several budgets."""

from dataclasses import replace
from typing import Any

from loopfold.cli.compare.ranking import ladder_result
from loopfold.cli.compare.study import Study
from loopfold.cli.options import Compare
from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.files import write_record
from loopfold.launch import launched_rank
from loopfold.report.result import RunResult
from loopfold.report.text import ladder_summary
from loopfold.training.reporting import write_ladder_report
from loopfold.training.run_folder import LADDER, REPORT, locked, require_no_model
from loopfold.training.setup import command_line


@takes(Compare)
def compare(options: Compare) -> RunResult:
    """Trains and ranks layouts in the folder `out`, or resumes the study that is there.

    The result's `ranking` has a row for each layout, best first, with its mean `score` over the
    seeds, their `spread`, its sizes, and the layouts that it is `within_noise_of`.
    """
    require(launched_rank() is None, "compare does not run under torchrun; give it --workers")
    return RunResult(_climb(options) if options.budgets else Study(options).run())


def _climb(options: Compare) -> Result:
    """Runs a study for each budget, in a folder of its own, tuning from the last one's rates."""
    out, unit = options.out, "minutes" if options.matched == "time" else "steps"
    if not (out / LADDER).exists():
        require_no_model(out)
    studies = {}
    for budget in sorted(options.budgets):
        value: Any = int(budget) if budget.is_integer() else budget
        own = replace(options, budgets=(), out=out / f"{unit}-{value}", **{unit: value})
        studies[value] = Study(own, home=out)
    rungs: list[Result] = []
    baseline = next(iter(studies.values())).entries[0].name
    with locked(out):
        for budget, study in studies.items():
            if not (out / LADDER).exists():
                _write(options, ladder_result(rungs, unit, baseline, finished=False))
            for row in rungs[-1]["ranking"] if rungs else ():
                study.first_rates[row["layout"]] = row["learning_rate"]
            found = study.run()
            rungs.append({"budget": budget, "folder": study.options.out.name})
            rungs[-1] |= {name: found[name] for name in study.record["result"]}
            result = ladder_result(rungs, unit, baseline, finished=len(rungs) == len(studies))
            record = _write(options, result)
        write_ladder_report(out, record)
    result = {"out": str(out), "report": str(out / REPORT)} | result
    return result | {"summary": ladder_summary(result)}


def _write(options: Compare, result: Result) -> Result:
    record = {"result": result, "command": command_line(options)}
    write_record(options.out / LADDER, record)
    return record
