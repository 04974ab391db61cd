import random

import pytest
from tokenizers import Tokenizer, decoders, models

from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.language.streaming import TextStream

BYTES = given_tokenizer("bytes")


def pieces(data, stops=(), decode=BYTES.decode, prompt=(97,)):
    stream, made = TextStream(decode, prompt, stops), []
    for token in data:
        if not stream.stopped:
            made.append(stream.add(token))
    return [piece for piece in [*made, stream.close()] if piece]


def test_no_piece_holds_half_a_character():
    assert pieces("é€🙂x".encode()) == ["é", "€", "🙂", "x"]
    assert pieces("a🙂".encode()[:-1]) == ["a"]
    assert pieces(b"\xffab") == ["\ufffda", "b"]  # no character at all


@pytest.mark.parametrize("seed", range(20))
def test_a_text_ends_before_the_first_stop_string_to_be_completed(seed):
    draw = random.Random(seed).choices
    text, stops = "".join(draw("aé\n", k=14)), ["".join(draw("aé\n", k=k)) for k in (3, 4)]
    read = next((text[:n] for n in range(15) if any(s in text[:n] for s in stops)), text)
    end = min((read.index(stop) for stop in stops if stop in read), default=None)
    assert "".join(pieces(text.encode(), stops)) == text[:end]


def test_a_tokenizer_that_drops_the_first_space_keeps_those_between_words():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    backend.decoder = decoders.Metaspace()
    assert pieces([1, 2, 0], decode=backend.decode, prompt=[0]) == [" b", "c", " a"]


def test_a_prompt_that_ends_in_characters_spelt_as_bytes():
    backend = Tokenizer(
        models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)}, "<0x00>")
    )
    backend.decoder = decoders.ByteFallback()
    assert pieces("語だ".encode(), decode=backend.decode, prompt=list("これは日本".encode())) == [
        "語",
        "だ",
    ]
