import pytest
import torch
from torch.testing import assert_close

from loopfold import LanguageModel, LoopfoldError, ModelConfig, Trunk
from loopfold.models.inputs import BigramEmbedding
from tests.support import VOCABULARY, random_ids


def rows_read(ids, mask=None, openers=()):
    table = BigramEmbedding(1000, 1, openers)
    table.weight.data = torch.arange(1000.0)[:, None]
    mask = mask and torch.tensor([mask]).bool()
    return table.of(torch.tensor([ids]), mask, None).long().flatten().tolist()


def test_a_row_stands_for_an_ordered_pair_and_stored_models_keep_it():
    alone, forward, backward, again = rows_read([5, 7, 5, 7])
    assert forward == again and len({alone, forward, backward}) == 3
    assert forward == (6 * 1_327_217_885 + 7 * 889_516_853) % (2**31 - 1) % 1000


def test_a_pair_reaches_over_padding_but_not_into_an_earlier_document():
    assert rows_read([9, 5, 9, 7], mask=[0, 1, 0, 1])[1::2] == rows_read([5, 7])
    assert rows_read([5, 0, 7], openers=(0,))[1:] == rows_read([0, 7])


def test_a_new_table_changes_nothing_and_only_a_language_model_has_one():
    config, ids = ModelConfig(layout="1", width=8, vocab_size=VOCABULARY), random_ids(2, 5)
    plain, paired = LanguageModel(config), LanguageModel(config.changed(bigrams=31))
    missing = paired.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert missing == ["input.bigrams.weight"]
    assert_close(paired(ids).logits, plain(ids).logits)
    with pytest.raises(LoopfoldError, match="bigrams are for language models"):
        Trunk(ModelConfig(layout="1", width=8, bigrams=31))
