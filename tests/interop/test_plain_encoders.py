"""An exported encoder in transformers and in sentence-transformers."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from loopfold.config.relayout import plans_for
from loopfold.encoders.shrink.work import Work
from loopfold.models.relayout import relaid
from tests.interop.checkpoints import SIZES, TEXTS, UNTYPED, require_match, saved, with_tokenizer


def relaid_copy(folder, layout, family="Bert", head="Model", **settings):
    saved(folder / "theirs", family, head, **settings)
    with_tokenizer(folder / "theirs")
    model = loopfold.load(folder / "theirs")
    loopfold.save(relaid(model, plans_for(model.config, layout)[0]), folder / "ours")
    return folder / "ours"


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("family", sorted(set(SIZES) - {"Funnel", "XLMRoberta"}))
def test_every_family_leaves_as_itself(family, head, tmp_path):
    saved(tmp_path / "theirs", family, head)
    loopfold.save(ours := loopfold.load(tmp_path / "theirs"), tmp_path / "ours")
    result = loopfold.export(tmp_path / "ours", format="plain", out=tmp_path / "out")
    assert result["architecture"] == family + head
    theirs, found = getattr(transformers, family + head).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]
    require_match(theirs.eval(), ours, types=family not in UNTYPED)


@pytest.mark.parametrize(("family", "layout"), [("Bert", "1"), ("ModernBert", "3")])
def test_dropped_blocks_leave_a_plain_model(family, layout, tmp_path):
    ours = relaid_copy(tmp_path, layout, family, "ForSequenceClassification")
    loopfold.export(ours, format="plain", out=tmp_path / "out")
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    assert classify.model.config.num_hidden_layers == int(layout)
    for theirs, found in zip(classify(TEXTS), loopfold.pipeline(ours)(TEXTS), strict=True):
        assert found["prediction"] == theirs["label"]
        assert found["confidence"] == pytest.approx(theirs["score"], abs=1e-4)


@pytest.mark.parametrize("layout", ["1", "1-1/2"])
def test_an_embedder_loads_in_sentence_transformers_folded_or_not(layout, tmp_path):
    ours = relaid_copy(tmp_path, layout)
    loopfold.export(ours, format="sentence-transformers", out=tmp_path / "out")
    theirs = SentenceTransformer(
        str(tmp_path / "out"), device="cpu", trust_remote_code="/" in layout
    )
    expected = torch.tensor(loopfold.predict(ours, TEXTS)["embeddings"])
    assert_close(theirs.encode(TEXTS, convert_to_tensor=True), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", sorted(SIZES))
def test_a_narrowed_model_leaves_filled_with_zeros_or_is_refused(family, tmp_path):
    saved(tmp_path / "theirs", family, "ForSequenceClassification")
    model = loopfold.load(tmp_path / "theirs")
    work = Work(model.config, [10], int8=False)
    merits = {key: torch.rand_like(own) for key, own in work.equal_merits().items()}
    narrow = relaid(model, *work.narrowed(work.whole.plan, 0.4, merits), merits)
    loopfold.save(narrow, tmp_path / "ours")
    if family in ("Funnel", "MPNet"):
        with pytest.raises(LoopfoldError, match="no plain form"):
            loopfold.export(tmp_path / "ours", format="plain", out=tmp_path / "out")
        return
    loopfold.export(tmp_path / "ours", format="plain", out=tmp_path / "out")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    ids = torch.randint(3, model.config.vocab_size, (2, 9))
    assert_close(theirs.eval()(ids).logits, narrow(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(narrow(ids).logits, model(ids).logits, atol=1e-3)


def test_a_folded_model_has_no_plain_form(tmp_path):
    with pytest.raises(LoopfoldError, match="no standard architecture has folds"):
        loopfold.export(relaid_copy(tmp_path, "1-1/2"), format="plain", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
