"""`loopfold prepare` tokenises text ahead of training."""

from loopfold.cli.options import Prepare
from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.training.corpus import Corpus
from loopfold.training.run_folder import locked


@takes(Prepare)
def prepare(options: Prepare) -> Result:
    """Tokenises text into a store that `train_lm` takes as its data."""
    corpus, out = Corpus(options), options.out
    require(not corpus.ready, f"{corpus.ready} is tokenised already; give it to train as --data")
    with locked(out):
        store = corpus.store(out)
    return {
        "out": str(out),
        "vocab_size": store.tokenizer.size,
        "train_tokens": len(store.train),
        "valid_tokens": len(store.valid),
        "bytes_per_token": store.train.bytes_per_token,
    }
