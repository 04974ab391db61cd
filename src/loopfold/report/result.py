"""The result of a run or a study, which shows its curves in a notebook."""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopfold.report import text


class RunResult(dict[str, Any]):
    """A dict of the figures of a run or a study. A notebook shows it with its curves.

    The curves are read from the folder `result["out"]` whenever it is shown, and are left out if
    that folder is gone.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as a dict that opens without loopfold, also in `torch.load`."""
        return OrderedDict, (), None, None, iter(self.items())

    def __str__(self) -> str:
        return self.get("summary") or repr(self)

    def _repr_html_(self) -> str:
        from loopfold.report import page  # matplotlib is slow to import

        if "budgets" in self:
            return page.render(
                in_notebook=True,
                standings=text.ladder_standings(self),
                remarks=text.ladder_remarks(self),
                overview=[page.ladder_chart(self)],
            ).html
        content: dict[str, object]
        if "ranking" in self:
            content = {"standings": text.standings(self), "remarks": text.remarks(self)}
            folders = {row["layout"]: row["runs"] for row in self["ranking"]}
            axis = page.MATCHED_AXES[self["match"]]
        else:
            content = {"figures": text.main_figures(self), "summary": self.get("summary")}
            folders, axis = {"": ["."]}, "step"
        with suppress(OSError, LookupError, TypeError, ValueError):  # its records may be damaged
            seeds = {
                layout: [page.Measured.read(Path(self["out"], folder)) for folder in own]
                for layout, own in folders.items()
            }
            content["overview"] = page.training_charts(seeds, axis, every_axis=False)
        return page.render(in_notebook=True, **content).html
