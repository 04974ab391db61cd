"""How fast a run goes, measured from one log line to the next."""

from collections.abc import Sequence

from loopfold.hardware import Hardware
from loopfold.training.distributed.group import world
from loopfold.training.update import StepResult


class Speedometer:
    def __init__(self, hardware: Hardware, unit: str) -> None:
        self.hardware, self.unit = hardware, unit
        self.pace = 0.0  # seconds a step
        self.shown: list[str] = []  # for the progress bar
        self._since = 0.0

    def start(self, seconds: float) -> None:
        """Also after validating and saving, which are no part of a step's speed."""
        self._since = seconds

    def lap(self, results: Sequence[StepResult], seconds: float) -> dict[str, float]:
        """The figures of a log line, for the steps that the device has just finished."""
        took, self._since = max(seconds - self._since, 1e-9), seconds
        self.pace = took / len(results)
        speed = round(sum(result.count for result in results) / took)
        figures: dict[str, float] = {"tokens_per_second": speed}
        self.shown = [f"{speed:,} {self.unit}/s"]
        if peak := self.hardware.peak_flops:
            share = 2 * sum(result.macs for result in results) / (took * peak * world().size)
            figures["share_of_peak"] = round(share, 4)
            self.shown.append(f"{share:.0%} of peak")
        if memory := self.hardware.peak_memory():
            figures["peak_bytes"] = memory
            self.shown.append(f"{memory / 1e9:.1f} GB")
        return figures
