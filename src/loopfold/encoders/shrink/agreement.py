"""How far one model's outputs for a task are from another's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.encoders.shrink.ranking import CUTOFF, Ranking, kept_order
from loopfold.encoders.tasks.tagging import entities
from loopfold.encoders.tasks.task import Example, Task

TEMPERATURE = 2.0  # softens a confident teacher, so that its other answers count too
SIMILARITY_WEIGHT = 10.0  # of the squared error of a batch's similarities
_NAMES = {
    "regress": "explained variance",
    "embed": "cosine",
    "tag": "same tags",
    "rank": f"NDCG at {CUTOFF} by the original's order",
}

Logits = Sequence[Tensor]  # of an example's pieces


class Agreement:
    """`spread` is the standard deviation of a regression's outputs, which scales its errors."""

    def __init__(self, task: Task, spread: float = 1.0) -> None:
        self.task, self.spread = task, spread
        self.kind = "rank" if isinstance(task, Ranking) else task.columns.task
        self.is_labelled = task.columns.label is not None
        self.by_entity = self.kind == "tag" and bool(entities(task.head.labels))
        self.name = "entity F1" if self.by_entity else _NAMES.get(self.kind, "same answers")

    def tally(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        """A numerator and a denominator. The agreement is the ratio of their sums over rows."""
        if self.kind in ("regress", "embed"):
            return 1 - float(self.loss(example, ours, theirs)), 1
        a, b = (self.task.answer(example, logits)["prediction"] for logits in (ours, theirs))
        if self.kind == "rank":
            return kept_order(a, b), 1
        if self.by_entity:
            found, wanted = set(entities(a)), set(entities(b))
            return 2 * len(found & wanted), len(found) + len(wanted)
        return (sum(map(str.__eq__, a, b)), len(b)) if self.kind == "tag" else (a == b, 1)

    def loss(self, example: Example, ours: Logits, theirs: Logits) -> Tensor:
        if self.kind == "embed":
            return (
                1 - F.cosine_similarity(torch.stack(list(ours)), torch.stack(list(theirs))).mean()
            )
        total = ours[0].new_zeros((), dtype=torch.float32)
        if self.kind in ("regress", "rank"):
            total = (
                ((torch.cat(list(ours)) - torch.cat(list(theirs))) / self.spread).square().mean()
            )
        if self.kind == "regress":
            return total
        decisions = (self.task.decisions(example, logits) for logits in (ours, theirs))
        for pair in zip(*decisions, strict=True):
            a, b = (self._log_chances(logits.float() / TEMPERATURE) for logits in pair)
            total = total + F.kl_div(a, b, reduction="sum", log_target=True) * TEMPERATURE**2
        return total

    def batch_loss(self, ours: Sequence[Logits], theirs: Sequence[Logits]) -> Tensor | float:
        """For an embedder, the error of the similarities within a batch, summed over rows."""
        if self.kind != "embed":
            return 0.0
        a, b = (
            F.normalize(torch.stack([piece for own in side for piece in own]).float())
            for side in (ours, theirs)
        )
        return SIMILARITY_WEIGHT * len(ours) * F.mse_loss((a @ a.T).float(), (b @ b.T).float())

    def direction(self, example: Example, logits: Logits) -> Tensor:
        """The example's centred logits as one vector, for a cosine similarity."""
        if self.kind in ("regress", "embed"):
            return torch.cat(list(logits)).float() - self.task.head.mean
        if self.task.head.multi_label:
            return logits[0].float()
        groups = (group.float() for group in self.task.decisions(example, logits))
        return torch.cat([(group - group.mean(1, keepdim=True)).flatten() for group in groups])

    def _log_chances(self, logits: Tensor) -> Tensor:
        """A label of several has one logit, which stands against zero."""
        return (F.pad(logits, (1, 0)) if self.task.head.multi_label else logits).log_softmax(1)


def ratio(part: float, whole: float) -> float:
    """0 / 0 counts as full agreement, as when neither model finds an entity."""
    return part / whole if whole else 1.0
