"""`loopfold report`, which writes the report of a run or a study again."""

from pathlib import Path

from loopfold.cli.options import Report
from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import read_record
from loopfold.models.migrate import migrate_study
from loopfold.report.page import Page
from loopfold.training.reporting import write_ladder_report, write_run_report, write_study_report
from loopfold.training.run_folder import LADDER, RECORD, REPORT, STUDY, RunFolder

FIGURES = "figures"


@takes(Report)
def write_report(options: Report) -> Result:
    """Writes report.html again, from what a run or a study has stored."""
    folder = options.folder
    require(folder.is_dir(), f"{folder} is no folder; name the --out of a run or a study")
    try:
        pages = _pages(folder)
    except LoopfoldError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise LoopfoldError(
            f"the records in {folder} are damaged ({type(error).__name__}: {first_line(error)}); "
            "restore them"
        ) from None
    result: Result = {"report": str(folder / REPORT)}
    if options.figures:
        paths = [page.write_figures(at / FIGURES, options.figures) for at, page in pages.items()]
        result |= {"out": str(folder / FIGURES), "figures": [str(p) for own in paths for p in own]}
    return result


def _pages(folder: Path) -> dict[Path, Page]:
    """Writes the folder's report, and for a ladder that of each budget too."""
    if (folder / LADDER).exists():
        pages = {folder: write_ladder_report(folder, migrate_study(read_record(folder / LADDER)))}
        for study in sorted(folder.glob(f"*/{STUDY}")):
            pages |= _pages(study.parent)
        return pages
    if (folder / STUDY).exists():
        return {folder: write_study_report(folder, migrate_study(read_record(folder / STUDY)))}
    require(
        (folder / RECORD).exists(),
        f"{folder} has no {RECORD} and no {STUDY}; name the --out of a run or a study",
    )
    return {folder: write_run_report(folder, RunFolder(folder).record)}
