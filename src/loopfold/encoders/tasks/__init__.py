"""An encoder's tasks. Each turns rows into inputs, and logits into losses, answers and scores."""

from loopfold.config.encoder import Head
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks.columns import Columns
from loopfold.encoders.tasks.task import LabelledTask, Task
from loopfold.encoders.tasks.texts import Choose, Classify, Embed, MultiLabel, Regress
from loopfold.encoders.tasks.tokens import AnswerQuestions, Tag

_LABELLED: dict[str, type[LabelledTask]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "answer": AnswerQuestions,
    "choose": Choose,
}


def labelled_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> LabelledTask:
    """Returns the task that the columns are for, which must be one that has labels."""
    kind = MultiLabel if head and head.multi_label else _LABELLED[columns.task]
    return kind(columns, head, tokenizer)


def any_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> Task:
    """Returns the task that the columns are for, which may also be to embed."""
    return (Embed if columns.task == "embed" else labelled_task)(columns, head, tokenizer)
