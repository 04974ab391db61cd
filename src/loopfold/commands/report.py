"""`loopfold report`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loopfold.commands.options import Report
from loopfold.config.options import Result, takes
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import read_record
from loopfold.training.reporting import write_run_report, write_study_report
from loopfold.training.run_folder import RECORD, REPORT, STUDY, RunFolder


@takes(Report)
def write_report(options: Report) -> Result:
    """Writes report.html again, from what a run or a study has stored."""
    folder = options.folder
    require(folder.is_dir(), f"{folder} is no folder; name the --out of a run or a study")
    with _damage(folder):
        if (folder / STUDY).exists():
            write_study_report(folder, read_record(folder / STUDY))
        else:
            require(
                (folder / RECORD).exists(),
                f"{folder} has no {RECORD} and no {STUDY}; name the --out of a run or a study",
            )
            write_run_report(folder, RunFolder(folder).record)
    return {"report": str(folder / REPORT)}


@contextmanager
def _damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except LoopfoldError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise LoopfoldError(
            f"the records in {folder} are damaged ({type(error).__name__}: {first_line(error)}); "
            "restore them"
        ) from None
