import pytest
import torch

import loopfold
from loopfold import MLP, ModelConfig, StageConfig
from tests.support import randomised


@pytest.fixture
def convert(trained, tmp_path):
    """Of a random model with the given layout, which is `convert.source` afterwards."""

    def run(old, new, stage=None, out="new", dtype=torch.float32, **options):
        stage = stage or StageConfig(feed_forward=MLP(hidden=24, activation="silu", gated=True))
        config = ModelConfig(layout=old, width=16, vocab_size=300, context=32, stages=stage)
        torch.manual_seed(0)
        run.source = randomised(config, torch.float32).eval()
        run.source.tokenizer_json = loopfold.load(trained).tokenizer_json
        loopfold.save(run.source.to(dtype), tmp_path / "old")
        run.source.float()
        options = {"steps": 0} | options
        run.result = loopfold.train_lm(
            init=tmp_path / "old", layout=new, out=tmp_path / out, **options
        )
        return loopfold.load(tmp_path / out)

    return run
