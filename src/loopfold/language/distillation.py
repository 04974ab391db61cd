"""The objective of a language model that learns to predict as another does."""

from typing import Any, Self

import torch
import torch.nn.functional as F

from loopfold.language.objective import NextToken, TokenBatch
from loopfold.language.scoring import states_at_once
from loopfold.models.language import LanguageModel
from loopfold.training.objective import Loss


class Imitation(NextToken):
    """Its loss is the KL divergence from the teacher's predictions."""

    compiled_methods = ()

    def __init__(self, teacher: LanguageModel, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._teacher = (teacher,)  # not a submodule, so that it is not checkpointed

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        self._teacher[0]._apply(function)  # it follows the student to its device
        return super()._apply(function, recurse)

    def forward(self, batch: TokenBatch) -> Loss:
        model, (teacher,) = self.model, self._teacher
        inputs, begins, targets, count = self.split(batch)
        hidden, aux_loss = model.hidden(inputs, None, batch.loops, begins=begins)
        with torch.no_grad():
            wanted = teacher.hidden(inputs, begins=begins).hidden
        columns = hidden.flatten(0, 1), wanted.flatten(0, 1), targets.flatten() >= 0
        size, total = states_at_once(model, columns[0]), []
        for ours, theirs, learnt in zip(*(column.split(size) for column in columns), strict=True):
            with torch.no_grad():
                goal = teacher.head(theirs).float().log_softmax(1)
            guess = model.head(ours).float().log_softmax(1)
            total.append(
                (F.kl_div(guess, goal, reduction="none", log_target=True).sum(1) * learnt).sum()
            )
        return Loss(torch.stack(total).sum(), count, aux_loss * count)
