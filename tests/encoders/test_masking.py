import pytest
import tokenizers
import torch

from loopfold.data.text.tokenizer import Tokenizer, given_tokenizer, train_bpe
from loopfold.encoders.objectives import Masker
from loopfold.encoders.pair_tokenizer import PairTokenizer
from tests.support import prose


def trained(model, trainer, splitter, decoder):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    backend.train_from_iterator([prose(100)], trainer(vocab_size=60, show_progress=False))
    return Tokenizer(backend)


@pytest.fixture(params=["bytes", "bpe", "wordpiece", "metaspace"])
def tokenizer(request, book):
    models, trainers = tokenizers.models, tokenizers.trainers
    splitters, decoders = tokenizers.pre_tokenizers, tokenizers.decoders
    return {
        "bytes": lambda: given_tokenizer("bytes"),
        "bpe": lambda: train_bpe([book], None, 280),
        "wordpiece": lambda: trained(
            models.WordPiece(),
            trainers.WordPieceTrainer,
            splitters.Whitespace(),
            decoders.WordPiece(),
        ),
        "metaspace": lambda: trained(
            models.BPE(), trainers.BpeTrainer, splitters.Metaspace(), decoders.Metaspace()
        ),
    }[request.param]()


def masked(tokenizer, spans, rows=200):
    tokens = tokenizer.for_encoder(first_type=2)
    windows = torch.tensor(tokenizer.encode([prose(3000)])[0][: rows * 102]).view(rows, 102)
    return tokens, Masker(tokens, spans)(windows, range(rows))


@pytest.mark.parametrize("spans", [False, True])
def test_the_shares_are_the_papers(tokenizer, spans):
    tokens, (original, shown, _, targets) = masked(tokenizer, spans)
    assert targets.sum(1).float().mean() == pytest.approx(15, abs=0.8)
    assert (shown[targets] == tokens.mask).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (shown == original)[targets].float().mean() == pytest.approx(0.1, abs=0.03)
    assert torch.equal(shown[~targets], original[~targets])
    assert not torch.isin(original[targets], torch.tensor(tokens.special)).any()


def test_spans_are_whole_words(tokenizer):
    tokens, rows = masked(tokenizer, spans=True)
    word = tokenizer.encode(["the harbour"])[0][len(tokenizer.encode(["the"])[0]) :]
    assert [tokens.starts_word[id_] for id_ in word] == [True] + [False] * (len(word) - 1)
    inside = ~torch.tensor(tokens.starts_word)[rows.original][:, 2:]
    assert not (rows.targets[:, 2:] != rows.targets[:, 1:-1])[inside].any()


def test_pretraining_rows_are_laid_out_as_texts_will_be(tokenizer):
    tokens, rows = masked(tokenizer, spans=False, rows=10)
    tokenizer = PairTokenizer(tokens.json, "", 200)
    assert {int(types[-1]) for types in rows.types} == {0, 1}
    for ids, types in zip(rows.original.tolist(), rows.types.tolist(), strict=True):
        cut = ids.index(tokens.separator)
        piece = tokenizer.join(*filter(None, [ids[1:cut], ids[cut + 1 : -1]]))
        assert (piece.ids, piece.types or types) == (ids, types)
