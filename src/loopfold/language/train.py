"""`loopfold train lm`"""

from loopfold.config.options import Result, takes
from loopfold.language.convert import FromModelJob, convert_only
from loopfold.language.job import LanguageJob
from loopfold.language.options import TrainLM
from loopfold.training.fit import fit_job


@takes(TrainLM)
def train_lm(options: TrainLM) -> Result:
    """Trains a language model in the folder `out`, or resumes the run that is there."""
    if options.init is None:
        return fit_job(LanguageJob(options))
    if not options.data:
        return convert_only(options, options.init)
    return fit_job(FromModelJob(options, options.init))
