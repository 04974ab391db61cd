"""What a study needs to know of each `train` command."""

from collections.abc import Callable
from typing import Any, NamedTuple

from loopfold.config.options import Result, TrainLM
from loopfold.data.text.store import Store
from loopfold.encoders import pretrain
from loopfold.encoders.options import TrainElectra, TrainMLM
from loopfold.icl import train as train_icl
from loopfold.icl.options import TrainICL
from loopfold.language import train as train_lm
from loopfold.tabular import train as train_table
from loopfold.tabular.options import TrainTable
from loopfold.training.fit import Planned
from loopfold.training.text_job import TextRun


class Kind(NamedTuple):
    options: type
    train: Callable[..., Result]
    metric: str  # lower is better
    text_run: Callable[[Any, Result], TextRun] | None = None
    without_text: Callable[[Any], Planned] | None = None

    def plan(self, options: Any, store: Store | None, threads: int, stored: Result) -> Planned:
        """What these options would train, after what is `stored`. It refuses what `train` would."""
        if self.text_run:
            return self.text_run(options, stored).plan(store, threads)
        assert self.without_text
        return self.without_text(options)


KINDS = {
    "lm": Kind(TrainLM, train_lm.train_lm, "bits_per_byte", TextRun),
    "mlm": Kind(TrainMLM, pretrain.train_mlm, "loss", pretrain.EncoderRun),
    "electra": Kind(TrainElectra, pretrain.train_electra, "loss", pretrain.EncoderRun),
    "icl": Kind(TrainICL, train_icl.train_icl, "error", without_text=train_icl.plan),
    "table": Kind(TrainTable, train_table.train_table, "loss", without_text=train_table.plan),
}
