"""The objective with which a shrunk encoder, the student, learns to answer as the original does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.schedule import Visit, schedule
from loopfold.data.tables.rows import Row
from loopfold.data.text.windows import mix, permute
from loopfold.encoders.shrink.agreement import Agreement, ratio
from loopfold.encoders.tasks.inference import PieceOutput, read_examples
from loopfold.encoders.tasks.task import Example
from loopfold.models.encoder import Encoder
from loopfold.training.objective import Loss, Objective

STATE_WEIGHT = 10.0  # of the states' loss, where that of the logits has weight 1
MAX_KEPT_BYTES = 2 << 30  # of the teacher's outputs
SORTED_STEPS = 8  # the rows of this many steps are sorted by length, and then shared out
EARLIER_VISITS = 1  # before the first change to the layout, which are trained too


class TeacherBatch(NamedTuple):
    examples: list[Example]
    targets: list[list[PieceOutput]]


class Teacher:
    """Caches the original model's outputs for each row, up to MAX_KEPT_BYTES."""

    def __init__(self, model: Encoder, student: Encoder) -> None:
        self.model, self._bytes = model, 0
        self._kept: dict[int, list[PieceOutput]] = {}
        ours, theirs = map(_last_strides, (student, model))
        self._ratio = max(1, ours[-1] // theirs[-1])
        # The last two visits are matched only if no fold stands between them in either model.
        aligned = [self._ratio * stride for stride in theirs] == ours == [ours[-1]] * 2
        self.visits = 2 if aligned and student.encoder_config.reads_first_only else 1

    @torch.no_grad()
    def read(self, numbers: Sequence[int], examples: Sequence[Example]) -> list[list[PieceOutput]]:
        """Returns the outputs for the examples, whose `numbers` are their keys in the cache."""
        new = {n: one for n, one in zip(numbers, examples, strict=True) if n not in self._kept}
        made = {}
        with torch.autocast(self.model.device.type, enabled=False):
            readings = read_examples(self.model, list(new.values()), self.visits)
        for number, pieces in zip(new, readings, strict=True):
            made[number] = pieces = [
                PieceOutput(logits.clone(), [self._pooled(one) for one in states])
                for logits, states in pieces
            ]
            if self._bytes < MAX_KEPT_BYTES:
                self._kept[number] = pieces
                self._bytes += sum(t.nbytes for one in pieces for t in (one.logits, *one.states))
        return [made.get(number) or self._kept[number] for number in numbers]

    def _pooled(self, states: Tensor) -> Tensor:
        """Pools the teacher's states to the stride of the student's."""
        first, rest = states.tensor_split([int(self.model.encoder_config.separate_cls)])
        if len(rest):
            rest = F.avg_pool1d(rest.T, self._ratio, ceil_mode=True).T
        return torch.cat([first, rest]).bfloat16()


class Distillation(Objective):
    """Matches the teacher's logits, and its states after the last visits."""

    model: Encoder
    unit = "rows"
    is_regular, shapes = False, "many"  # rows are batched by their length
    publishes_best = False  # it is judged first

    def __init__(
        self,
        model: Encoder,
        teacher: Encoder,
        agreement: Agreement,
        rows: Sequence[Row],
        valid: Sequence[Row],
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.agreement, self.rows = agreement, rows
        if model.head is not None and model.head.config.pretrains:
            model.head.requires_grad_(False)  # it is not read, and DDP would wait for its gradient
        self.teacher = Teacher(teacher, model)  # not a submodule, so that it is not checkpointed
        self.valid, self.distinct_examples = agreement.task.examples(valid), len(rows)
        self._window = max(1, min(SORTED_STEPS, len(rows) // batch_size))
        self._sorted: dict[int, list[tuple[int, Example]]] = {}

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode, since dropout would only blur what there is to imitate."""
        return super().train(False)

    def batch(self, step: int, indices: range) -> TeacherBatch:
        window, turn = divmod(step, self._window)
        start = permute(turn, self._window, mix(self.seed, window)) * self.batch_size
        drawn = self._by_length(window)[start + indices.start : start + indices.stop]
        numbers, examples = map(list, zip(*drawn, strict=True))
        return TeacherBatch(examples, self.teacher.read(numbers, examples))

    def _by_length(self, window: int) -> list[tuple[int, Example]]:
        """Returns the numbered rows of several steps, sorted so that each needs little padding."""
        if window not in self._sorted:
            places = range(self._window * self.batch_size)
            numbers = self.shuffled(window * self._window, places, len(self.rows))
            examples = self.agreement.task.examples([self.rows[number] for number in numbers])
            drawn = zip(numbers, examples, strict=True)
            self._sorted = {window: sorted(drawn, key=lambda pair: pair[1].tokens)}
        return self._sorted[window]

    def forward(self, batch: TeacherBatch) -> Loss:
        readings = read_examples(self.model, batch.examples, self.teacher.visits)
        ours, theirs = list(map(_logits, readings)), list(map(_logits, batch.targets))
        of_logits = list(map(self.agreement.loss, batch.examples, ours, theirs))
        of_batch = self.agreement.batch_loss(ours, theirs)
        penalty = _states_penalty(readings, batch.targets)
        return Loss(torch.stack(of_logits).sum() + of_batch, len(readings), penalty)

    def validate(self, micro_batch: int) -> dict[str, float]:
        return self.score(self.model)

    def ranking_score(self, scores: dict[str, float]) -> float:
        return whole_loss(scores)

    @torch.no_grad()
    def score(self, model: Encoder) -> dict[str, float]:
        """Returns any student's losses and agreement on the validation rows."""
        targets = self.teacher.read(range(-len(self.valid), 0), self.valid)
        readings = read_examples(model, self.valid, self.teacher.visits)
        pairs = list(zip(self.valid, map(_logits, readings), map(_logits, targets), strict=True))
        parts, wholes = zip(*(self.agreement.tally(*pair) for pair in pairs), strict=True)
        loss = sum(float(self.agreement.loss(*pair)) for pair in pairs) / len(pairs)
        penalty = float(_states_penalty(readings, targets)) / len(pairs)
        return {"loss": loss, "agreement": ratio(sum(parts), sum(wholes)), "state_loss": penalty}


def whole_loss(scores: Mapping[str, float]) -> float:
    """Adds the states' loss, which varies far less from row to row than that of the logits."""
    return scores["loss"] + scores["state_loss"]


def _last_strides(model: Encoder) -> list[int]:
    return [step.stride for step in schedule(model.config) if isinstance(step, Visit)][-2:]


def _logits(pieces: list[PieceOutput]) -> list[Tensor]:
    return [piece.logits for piece in pieces]


def _states_penalty(readings: list[list[PieceOutput]], targets: list[list[PieceOutput]]) -> Tensor:
    """Returns the weighted loss of the hidden states, summed over rows."""
    losses = [
        _state_loss(*pair) / len(ours)
        for ours, theirs in zip(readings, targets, strict=True)
        for mine, wanted in zip(ours, theirs, strict=True)
        for pair in zip(mine.states[::-1], wanted.states[::-1], strict=False)
    ]
    return STATE_WEIGHT * torch.stack(losses).sum()


def _state_loss(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns the squared error relative to the teacher's norm, so one weight suits all."""
    ours, theirs = ours[: len(theirs)].float(), theirs[: len(ours)].float()
    return (ours - theirs).square().sum() / theirs.square().sum().clamp_min(1e-12)


def unfreeze_changed(student: Encoder, unchanged: int) -> None:
    """Gives a frozen model its own weights to train, from just before its first change onwards.

    Its first `unchanged` visits still match the teacher, so a backward pass there would be wasted.
    """
    visits = [step for step in schedule(student.config) if isinstance(step, Visit)]
    visits = visits[max(0, unchanged - EARLIER_VISITS) :]
    stages: Any = student.trunk.stages
    parts = [stages[student.config.owner(step.stage)].blocks[step.block] for step in visits]
    parts += [student.head, student.trunk.norm, *(stages[step.stage].fold for step in visits)]
    for weight in {weight for part in parts if part is not None for weight in part.parameters()}:
        weight.data = weight.data.clone()
        weight.requires_grad_(True)
