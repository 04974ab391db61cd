"""The objective for aligned answers, in which a problem and its state last for several steps."""

import torch.nn.functional as F
from torch import Tensor

from loopfold.data.text.windows import mix
from loopfold.reasoning.augment import Augmentation
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.objective import EncodedProblem, Padded, ReasoningObjective, padded
from loopfold.reasoning.sources import Source
from loopfold.training.carry import CarriedState
from loopfold.training.objective import Loss


class Carried(ReasoningObjective):
    """Trains on problems of all lengths at once. Without a loop, each step has new ones."""

    def __init__(
        self,
        model: Reasoner,
        source: Source,
        batch_size: int,
        seed: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(model, source, batch_size, seed, augmentation)
        self.carried = CarriedState() if self.model.looped else None
        self._examples: dict[
            int, tuple[int, EncodedProblem]
        ] = {}  # by row, with the step it began at

    def batch(self, step: int, indices: range) -> tuple[Padded, Tensor | None]:
        for row in indices:
            began = self.carried.began(step, row) if self.carried else step
            if self._examples.get(row, (None,))[0] != began:
                problem = self.draw(None, mix(self.seed, began, row))
                self._examples[row] = began, self.example(problem)
        slots = self.carried.slots(step, indices) if self.carried else None
        return padded([self._examples[row][1] for row in indices]), slots

    def forward(self, batch: tuple[Padded, Tensor | None]) -> Loss:
        model, ((ids, mask, places, targets, columns), slots) = self.model, batch
        x = model.input(ids, mask, None)
        info = model.describe(x, mask, *columns)
        if self.carried:
            hidden, aux_loss = self.carried(model.trunk, x, slots, mask, info)
        else:
            hidden, aux_loss = model.trunk(x, mask, info=info)
        logits = model.head(model.to_read(hidden)).flatten(0, 1)[places]
        total = F.cross_entropy(logits, targets, reduction="sum")
        return Loss(total, len(targets), aux_loss * len(targets))

    def ranking_score(self, scores: dict[str, float]) -> float:
        """Counts longer problems too, since many models are exact at the trained length."""
        return scores["error"] + 1 - scores.get("longer_accuracy", 1) + scores["loss"]
