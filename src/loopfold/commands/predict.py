"""`loopfold predict`"""

from pathlib import Path

from loopfold.commands.options import Predict
from loopfold.config.kind import kind_named
from loopfold.config.options import Result, takes, unknown_to
from loopfold.errors import LoopfoldError
from loopfold.interop.opening import open_model
from loopfold.registry import find
from loopfold.report.sheet import require_writable


@takes(Predict)
def predict(options: Predict) -> Result:
    """Streams rows to `out`. Without it, the result holds a list for each of the new columns."""
    file = options.file if isinstance(options.file, Path) else None
    require_writable(options.out, file, model=options.model, takes_arrays=True)
    model = open_model(options.model, options.device, options.loops)
    kind = kind_named(model.config.kind)
    if kind.predict is None:
        raise LoopfoldError(f"{options.model} is {kind.noun}; give an encoder or a reasoner")
    answer = find(kind.predict)
    options.refuse(kind.noun, *unknown_to(answer, options))
    return answer(model, options)
