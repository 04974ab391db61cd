"""`loopfold eval`"""

from loopfold.commands.options import Evaluate
from loopfold.config.kind import kind_named
from loopfold.config.options import Result, takes, unknown_to
from loopfold.errors import LoopfoldError
from loopfold.interop.opening import open_model
from loopfold.registry import find


@takes(Evaluate)
def evaluate(options: Evaluate) -> Result:
    """Scores a model in the way that suits its kind."""
    model = open_model(options.model, options.device, options.loops, int8=bool(options.int8))
    kind = kind_named(model.config.kind)
    if kind.evaluate is None:
        raise LoopfoldError(f"{options.model} is {kind.noun}; {kind.advice}")
    score = find(kind.evaluate)
    options.refuse(kind.noun, *unknown_to(score, options))
    return score(model, options)
