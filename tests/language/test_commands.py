"""Streaming, the sweep over loops, and going on from a model."""

import subprocess
import sys
from unittest import mock

import pytest
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from tests.support import contents

GREEDY = {"temperature": 0, "max_new_tokens": 30}


def test_what_is_streamed_is_the_result_and_ends_before_a_stop_string(trained, capsys):
    free = loopfold.generate(trained, "The", **GREEDY)["text"]
    assert capsys.readouterr().out == ""
    texts = loopfold.generate(trained, ["The", "Zoë"], stop=["zzz", "."], stream=True, **GREEDY)
    assert texts["text"] == free.partition(".")[0] != free
    assert capsys.readouterr().out == "\n\n---\n\n".join(texts["texts"]) + "\n"


def test_eval_runs_no_padding_after_the_text(trained, tmp_path):
    (path := tmp_path / "short.txt").write_text("The captain.")

    hidden = loopfold.LanguageModel.hidden
    with mock.patch.object(
        loopfold.LanguageModel, "hidden", autospec=True, side_effect=hidden
    ) as run:
        tokens = loopfold.evaluate(trained, data=path)["tokens"]
    assert run.call_args.args[1].shape == (1, tokens)


def test_a_closed_pipe_ends_generation_quietly(trained):
    flags = "--prompt The --max-new-tokens 10000000 --temperature 0"
    command = [sys.executable, "-m", "loopfold", "generate", trained, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(20).startswith(b"The")
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_auto_and_the_sweep(trained, tmp_path):
    result = loopfold.evaluate(trained, sweep=True, max_loops=3, thresholds=[0, 3], out=tmp_path)
    one, two, _, never, at_once = points = result["sweep"]
    assert [point["loops"] for point in points] == [1, 2, 3, "auto", "auto"]
    assert (never["mean_passes"], at_once["mean_passes"], two["speedup"]) == (2, 1, 1)
    assert never["bits_per_byte"] == pytest.approx(result["bits_per_byte"], rel=1e-5)
    assert at_once["bits_per_byte"] == pytest.approx(one["bits_per_byte"], rel=1e-5)
    assert (tmp_path / "loops.png").read_bytes().startswith(b"\x89PNG")
    auto = loopfold.generate(trained, "The", loops="auto", threshold=3, **GREEDY)
    assert auto["text"] == loopfold.generate(trained, "The", loops=1, **GREEDY)["text"]


def test_init_starts_from_the_models_weights_and_leaves_it_alone(trained, book, tmp_path):
    before, first = contents(trained), loopfold.load(trained)
    options = {"init": trained, "data": book, "context": 16, "batch_size": 2}
    loopfold.train_lm(out=tmp_path / "still", steps=1, learning_rate=1e-12, **options)
    still = loopfold.load(tmp_path / "still")
    assert (still.config, still.tokenizer_json) == (first.config, first.tokenizer_json)
    assert_close(still.state_dict(), first.state_dict())

    loopfold.train_lm(out=tmp_path / "run", steps=3, **options)
    assert loopfold.train_lm(out=tmp_path / "run", steps=5, **options)["tokens"] == 5 * 2 * 16
    with pytest.raises(LoopfoldError, match="another init"):
        loopfold.train_lm(out=tmp_path / "run", steps=6, **options | {"init": tmp_path / "run"})
    with pytest.raises(LoopfoldError, match="use another --out"):
        loopfold.train_lm(out=trained, steps=70, **options)
    assert contents(trained) == before
