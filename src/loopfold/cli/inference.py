"""`loopfold eval` and `loopfold predict`, which hand a model to the application of its kind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

from loopfold.cli.options import Evaluate, Predict
from loopfold.command import takes
from loopfold.config.kinds import KINDS
from loopfold.config.options import ModelUse, Result
from loopfold.config.records import field_types
from loopfold.data.tables.writing import require_writable
from loopfold.errors import LoopfoldError
from loopfold.interop.load import open_model
from loopfold.models.base import Model


@takes(Evaluate)
def evaluate(options: Evaluate) -> Result:
    """Scores a model in the way that suits its kind, and returns the scores.

    A language model is scored on text or zero-shot tasks, an encoder on labelled rows, an
    in-context learner on prompts, and a reasoner on problems.
    """
    model = open_model(
        options.model, Model, options.device, loops=options.loops, int8=bool(options.int8)
    )
    match model.kind:
        case "language":
            from loopfold.language.evaluate import evaluate_language_model

            return _apply(evaluate_language_model, model, options)
        case "encoder":
            from loopfold.encoders.evaluate import evaluate_encoder

            return _apply(evaluate_encoder, model, options)
        case "learner":
            from loopfold.icl.evaluate import evaluate_learner

            return _apply(evaluate_learner, model, options)
        case "reasoner":
            from loopfold.reasoning.evaluate import evaluate_reasoner

            return _apply(evaluate_reasoner, model, options)
    raise LoopfoldError(f"{options.model} is {KINDS[model.kind].noun}; score it with table --model")


@takes(Predict)
def predict(options: Predict) -> Result:
    """Runs an encoder or a reasoner on rows, and writes them to `out` with their predictions.

    Without `out`, the result holds a list for each new column, such as `predictions`. A class is
    given by its name, as text.
    """
    file = options.file if isinstance(options.file, Path) else None
    require_writable(options.out, file, model=options.model.path, takes_arrays=True)
    model = open_model(options.model, Model, options.device, loops=options.loops)
    match model.kind:
        case "encoder":
            from loopfold.encoders.evaluate import predict_file

            return _apply(predict_file, model, options)
        case "reasoner":
            from loopfold.reasoning.evaluate import predict_file as solve_file

            return _apply(solve_file, model, options)
    noun = KINDS[model.kind].noun
    raise LoopfoldError(f"{options.model} is {noun}; give an encoder or a reasoner")


def _apply(function: Callable[[Any, Any], Result], model: Model, options: ModelUse) -> Result:
    """Calls the function, after refusing any option that the type of its `options` lacks."""
    honoured = field_types(get_type_hints(function)["options"])
    options.refuse(
        KINDS[model.kind].noun, *(name for name in vars(options) if name not in honoured)
    )
    return function(model, options)
