"""How far one model's outputs for a task are from another's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.encoders.tasks.tagging import entities
from loopfold.encoders.tasks.task import Example, Task

TEMPERATURE = 2.0  # softens a confident teacher, so that its other answers count too

Logits = Sequence[Tensor]  # of an example's pieces


class Agreement:
    """`spread` is the standard deviation of a regression's outputs, which scales its errors."""

    def __init__(self, task: Task, spread: float = 1.0) -> None:
        self.task, self.kind, self.spread = task, task.columns.task, spread
        self._by_entity = self.kind == "tag" and bool(entities(task.head.labels))

    @property
    def name(self) -> str:
        names = {"regress": "explained variance", "embed": "cosine", "tag": "same tags"}
        return "entity F1" if self._by_entity else names.get(self.kind, "same answers")

    def tally(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        """A numerator and a denominator. The agreement is the ratio of their sums over rows."""
        if self.kind in ("regress", "embed"):
            return 1 - float(self.loss(example, ours, theirs)), 1
        a, b = (self.task.answer(example, logits)["prediction"] for logits in (ours, theirs))
        if self._by_entity:
            found, wanted = set(entities(a)), set(entities(b))
            return 2 * len(found & wanted), len(found) + len(wanted)
        return (sum(map(str.__eq__, a, b)), len(b)) if self.kind == "tag" else (a == b, 1)

    def loss(self, example: Example, ours: Logits, theirs: Logits) -> Tensor:
        if self.kind == "regress":
            return ((ours[0][0] - theirs[0][0]) / self.spread).square()
        if self.kind == "embed":
            return 1 - F.cosine_similarity(ours[0], theirs[0], dim=0)
        total = ours[0].new_zeros((), dtype=torch.float32)
        decisions = (self.task.decisions(example, logits) for logits in (ours, theirs))
        for pair in zip(*decisions, strict=True):
            a, b = ((logits.float() / TEMPERATURE).log_softmax(1) for logits in pair)
            total = total + F.kl_div(a, b, reduction="sum", log_target=True)
        return total * TEMPERATURE**2

    def direction(self, example: Example, logits: Logits) -> Tensor:
        """The example's centred logits as one vector, for a cosine similarity."""
        if self.kind in ("regress", "embed"):
            return logits[0].float() - self.task.head.mean
        groups = (group.float() for group in self.task.decisions(example, logits))
        return torch.cat([(group - group.mean(1, keepdim=True)).flatten() for group in groups])


def ratio(part: float, whole: float) -> float:
    """0 / 0 counts as full agreement, as when neither model finds an entity."""
    return part / whole if whole else 1.0
