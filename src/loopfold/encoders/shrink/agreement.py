"""How far one model's outputs for a task are from another's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.encoders.tasks.tagging import by_word, entities
from loopfold.encoders.tasks.task import Example, Task

TEMPERATURE = 2.0  # brings out what a confident model thinks of the other answers

Logits = Sequence[Tensor]  # of an example's pieces


class Agreement:
    """`spread` is the deviation of a regression's outputs, by which its errors are measured."""

    def __init__(self, task: Task, spread: float = 1.0) -> None:
        self.task, self.kind, self.spread = task, task.columns.task, spread
        self._by_entity = self.kind == "tag" and bool(entities(task.head.labels))

    @property
    def name(self) -> str:
        names = {"regress": "explained variance", "embed": "cosine", "tag": "same tags"}
        return "entity F1" if self._by_entity else names.get(self.kind, "same answers")

    def tally(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        """A part and its whole. Summed over rows, their ratio is the agreement."""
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
        for pair in zip(self._choices(example, ours), self._choices(example, theirs), strict=True):
            a, b = ((logits / TEMPERATURE).log_softmax(1) for logits in pair)
            total = total + F.kl_div(a, b, reduction="sum", log_target=True)
        return total * TEMPERATURE**2

    def direction(self, example: Example, logits: Logits) -> Tensor:
        """All that a row's answer depends on, as one vector whose length does not matter."""
        if self.kind in ("regress", "embed"):
            return logits[0].float() - self.task.head.mean
        choices = self._choices(example, logits)
        return torch.cat([(own - own.mean(1, keepdim=True)).flatten() for own in choices])

    def _choices(self, example: Example, logits: Logits) -> list[Tensor]:
        """Each is [decisions, alternatives]."""
        if self.kind == "tag":
            return [by_word(example, logits).float()]
        if self.kind == "answer":
            pieces = zip(example.pieces, logits, strict=True)
            return [own[: max(1, len(piece.ids))].T.float() for piece, own in pieces]
        return [torch.cat(list(logits))[None].float()]


def ratio(part: float, whole: float) -> float:
    """With nothing to agree on, two models agree."""
    return part / whole if whole else 1.0
