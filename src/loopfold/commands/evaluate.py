"""`loopfold eval`"""

from loopfold.config.options import Evaluate, Result, takes
from loopfold.encoders.serving import evaluate_encoder
from loopfold.errors import LoopfoldError
from loopfold.hardware import keep_freed_memory
from loopfold.icl.evaluate_openml import evaluate_on_tables
from loopfold.icl.learner import Learner
from loopfold.interop.opening import open_model
from loopfold.language.evaluate import evaluate_on_text
from loopfold.models.encoder import Encoder
from loopfold.models.language import LanguageModel
from loopfold.tabular.learner import TableLearner


@takes(Evaluate)
def evaluate(options: Evaluate) -> Result:
    """Scores a model in the way that suits its kind."""
    model = open_model(options.model, options.device, options.loops)
    if isinstance(model, TableLearner):
        raise LoopfoldError(f"{options.model} is a table learner; score it with table --model")
    keep_freed_memory()
    if not isinstance(model, LanguageModel):
        options.refuse("not a language model", "threshold", "sweep", "tasks")
    if isinstance(model, Encoder):
        return evaluate_encoder(model, options)
    options.refuse("not an encoder", "text", "target", "choices", "header", "max_length", "abstain")
    if not isinstance(model, Learner):
        return evaluate_on_text(model, options)
    if model.prompt.binary:
        return evaluate_on_tables(model, options)
    from loopfold.icl.evaluate import evaluate_learner  # matplotlib is slow to import

    return evaluate_learner(model, options)
