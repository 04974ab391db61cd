"""`loopfold eval`

`loopfold predict`
"""

from pathlib import Path

from loopfold.cli.options import Evaluate, Predict
from loopfold.config.kind import kind_named
from loopfold.config.options import Result, takes, unknown_to
from loopfold.data.tables.writing import require_writable
from loopfold.errors import LoopfoldError
from loopfold.interop.load import open_model
from loopfold.models.base import Model
from loopfold.registry import find


@takes(Evaluate)
def evaluate(options: Evaluate) -> Result:
    """Scores a model in the way that suits its kind."""
    model = open_model(
        options.model, Model, options.device, loops=options.loops, int8=bool(options.int8)
    )
    kind = kind_named(model.config.kind)
    if kind.evaluate is None:
        raise LoopfoldError(f"{options.model} is {kind.noun}; {kind.advice}")
    score = find(kind.evaluate)
    options.refuse(kind.noun, *unknown_to(score, options))
    return score(model, options)


@takes(Predict)
def predict(options: Predict) -> Result:
    """Streams rows to `out`. Without it, the result holds a list for each of the new columns."""
    file = options.file if isinstance(options.file, Path) else None
    require_writable(options.out, file, model=options.model, takes_arrays=True)
    model = open_model(options.model, Model, options.device, loops=options.loops)
    kind = kind_named(model.config.kind)
    if kind.predict is None:
        raise LoopfoldError(f"{options.model} is {kind.noun}; give an encoder or a reasoner")
    answer = find(kind.predict)
    options.refuse(kind.noun, *unknown_to(answer, options))
    return answer(model, options)
