"""The table learner: reads rows with their targets, and predicts the targets of other rows."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.kernels.gpu.graphs import to_device
from loopfold.models.base import Model
from loopfold.nn.trunk import Trunk
from loopfold.tabular.attention import TableFrame
from loopfold.tabular.config import FACTS, NORMAL_QUANTILES, OUTPUTS, ROW_INPUTS, Neighbours
from loopfold.tabular.input_map import GAP, STANDARD, ColumnNetwork, Scale, expand, expand_targets

MOST_COLUMNS_SEEN = 128


class TableOutput(NamedTuple):
    """For the new rows. Means and quantiles are in the units that `scale` undoes."""

    log_odds: Tensor  # [tables, new rows], where the target is binary
    mean: Tensor  # the same shape, where it is not
    quantiles: Tensor  # [tables, new rows, levels]
    scale: Scale


class TableLearner(Model):
    """One token is one row. It holds the target, and its cells say where it lies."""

    kind = "table"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.kind == self.kind, "a table learner's config needs a column_width")
        self.config, attention = config, cast(Neighbours, config.stages[0].attention)
        self.columns = ColumnNetwork(
            config.column_width, attention.shape[0], attention.linear_heads
        )
        self.input = nn.Linear(ROW_INPUTS + FACTS, config.width)
        self.summary = nn.Linear(config.column_width, config.width, bias=False)
        self.trunk = Trunk(config)
        self.head = nn.Linear(config.width, OUTPUTS, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, y: Tensor, binary: Tensor, loops: Loops = None) -> TableOutput:
        """x [tables, rows, columns] has NaN for gaps, and begins with the examples.

        y [tables, examples] holds their targets, which are 0 or 1 where `binary` [tables] says so.
        """
        bases, ties = expand(x.double(), y.shape[1], self.head.weight.dtype)
        targets, scale = expand_targets(y.double(), binary, bases.dtype)
        return TableOutput(*self.from_bases(bases, ties, targets, binary, loops), scale)

    def from_bases(
        self, bases: Tensor, ties: Tensor, targets: Tensor, binary: Tensor, loops: Loops
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-odds, means and quantiles, from inputs that are expanded already.

        Expanding has no weights, needs float64 and would wait for a GPU, so a batch does it.
        """
        (_, rows, columns, _), n = bases.shape, targets.shape[1]
        target, rank, labels = targets.split(1, -1)
        positives = labels.sum((1, 2))
        odds = ((positives + 1) / (n - positives + 1)).log() * binary
        sizes = math.log(n / 100) / 1.5, math.log(min(columns, MOST_COLUMNS_SEEN) / 8)
        facts = torch.stack([*(torch.full_like(odds, size) for size in sizes), binary, odds], 1)
        points, summary = self.columns(bases, ties, target[..., 0], facts)

        known = [target, target.abs(), rank, labels, torch.ones_like(target)]
        inputs = [
            F.pad(torch.cat(known, -1), (0, 0, 0, rows - n)),
            bases[..., STANDARD].square().mean(-1, keepdim=True).log1p(),
            bases[..., GAP].mean(-1, keepdim=True),
            facts[:, None].expand(-1, rows, -1),
        ]
        embedded = self.input(torch.cat(inputs, -1)) + self.summary(summary)[:, None]
        hidden, _ = self.trunk(embedded, loops=loops, frame=TableFrame.of(points, n))
        logit, mean, spread, shifts = self.head(hidden[:, n:]).split([1, 1, 1, OUTPUTS - 3], -1)
        normal = to_device(torch.tensor(NORMAL_QUANTILES, dtype=shifts.dtype), shifts.device)
        quantiles = mean + spread.exp() * (normal + shifts / 4)
        return logit[..., 0] + odds[:, None], mean[..., 0], quantiles
