"""The objective of the table learner."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.config.schedule import Loops, draw_loops
from loopfold.data.text.windows import mix
from loopfold.kernels.gpu.graphs import to_device
from loopfold.tabular.config import LEVELS
from loopfold.tabular.input_map import expand, expand_targets
from loopfold.tabular.learner import MOST_COLUMNS_SEEN, TableLearner
from loopfold.tabular.prior import draw_table
from loopfold.training.objective import Loss, Objective

FEWEST_EXAMPLES, FEWEST_ASKED = 10, 56
ASKED_IN_BUNDLE = 336  # so that tables of every size weigh the same
CLASS_SHARE, WIDE_SHARE = 0.65, 0.06
VALIDATED = 40  # bundles


class Bundle(NamedTuple):
    """Tables of one shape, which are one row of a batch."""

    bases: Tensor  # [tables, examples + asked, columns, bases]
    ties: Tensor  # [tables, columns]
    targets: Tensor  # [tables, examples, forms]
    answers: Tensor  # [tables, asked]: labels where the target is binary, and else z-scores
    binary: Tensor  # [tables]


class TablePrior(Objective):
    model: TableLearner
    unit = "rows"
    is_regular, shapes = False, "many"  # each bundle has a shape of its own

    def batch(self, step: int, indices: range) -> list[tuple[Bundle, Loops]]:
        seeds = {row: mix(self.seed, step, row) for row in indices}
        return [
            (self._bundle(seed, row, self.batch_size), draw_loops(self.model.config, seed) or None)
            for row, seed in seeds.items()
        ]

    def forward(self, batch: list[tuple[Bundle, Loops]]) -> Loss:
        total, count = self.model.head.weight.new_zeros(()), 0
        for bundle, loops in batch:
            asked = bundle.answers.shape[1]
            total = total + self._losses(bundle, loops).sum() * asked
            count += bundle.answers.numel()
        return Loss(total, count, torch.zeros_like(total))

    @torch.no_grad()
    def validate(self, micro_batch: int) -> dict[str, float]:
        """On the same tables whatever the seed, so that runs can be compared."""
        bundles = tree_map_only(Tensor, lambda t: t.to(self.model.device), self._held_out)
        loops = tuple(shape.loops for shape in self.model.config.shapes if shape.looped) or None
        losses = [self._losses(bundle, loops).mean() for bundle in bundles]
        return {"loss": float(torch.stack(losses).mean())}

    @cached_property
    def _held_out(self) -> list[Bundle]:
        return [self._bundle(mix(-1, row), row, VALIDATED) for row in range(VALIDATED)]

    def _bundle(self, seed: int, stratum: int, strata: int) -> Bundle:
        """Its size is log-uniform within its stratum, so that every step has all sizes."""
        rng, most = np.random.default_rng(seed), self.model.config.context
        fewest = min(FEWEST_EXAMPLES, most)
        examples = round(fewest * (most / fewest) ** ((stratum + rng.random()) / strata))
        asked = min(max(FEWEST_ASKED, examples // 2), ASKED_IN_BUNDLE)
        usual = rng.lognormal(2.2, 0.7) if rng.random() > WIDE_SHARE else rng.lognormal(4, 0.6)
        columns = min(max(1, round(usual)), MOST_COLUMNS_SEEN)
        binary = rng.random(round(ASKED_IN_BUNDLE / asked)) < CLASS_SHARE
        tables = [draw_table(rng, examples + asked, columns, classes) for classes in binary]
        # Of several classes, the learner tells one from the rest.
        ys = [
            y == rng.choice(np.unique(y[:examples])) if classes else y * rng.choice([-1, 1])
            for (_, y), classes in zip(tables, binary, strict=True)
        ]
        arrays = np.stack([table.x for table in tables]), np.stack(ys).astype(float), binary
        x, y, flags = map(torch.from_numpy, arrays)
        bases, ties = expand(x.double(), examples, self.model.head.weight.dtype)
        targets, scale = expand_targets(y[:, :examples], flags, bases.dtype)
        scores = scale.standard(y[:, examples:, None])[..., 0].clamp(-10, 10)
        answers = y[:, examples:].where(flags[:, None], scores).to(bases.dtype)
        return Bundle(bases, ties, targets, answers, flags)

    def _losses(self, bundle: Bundle, loops: Loops) -> Tensor:
        """[tables]. A regression's errors count by their logarithm, as a likelihood's would."""
        log_odds, mean, quantiles = self.model.from_bases(
            bundle.bases, bundle.ties, bundle.targets, bundle.binary, loops
        )
        target = bundle.answers.to(mean.dtype)
        labels = target * bundle.binary[:, None]
        entropy = F.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        squared = (mean - target).square().mean(1)
        above = target[..., None] - quantiles
        levels = to_device(torch.tensor(LEVELS, dtype=target.dtype), target.device)
        pinball = torch.maximum(levels * above, (levels - 1) * above).mean((1, 2))
        of_numbers = (squared / 0.01).log1p() / 8 + (pinball / 0.02).log1p() / 4
        return entropy.mean(1).where(bundle.binary, of_numbers)
