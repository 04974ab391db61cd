"""Times decoding with a model that is loaded already. The prompt's time is included.

Unless a row says so, it is greedy and at batch 1, with 128 new tokens after 128 and no drafts.
"""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import tokenizers
import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import race
from benchmarks.speed.inputs import GRANITE, SMOLLM, sentences, text
from benchmarks.speed.rows import Row, raced
from loopfold.config.cost import cost
from loopfold.decoding import native_decoder
from loopfold.interop.load import open_model

TOKENS, SIZE = 128, "128 + 128 tokens"
PEAK_MEMORY = """import re, sys, torch
def held(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = held("VmRSS")
import loopfold
loopfold.load(sys.argv[1], int8=True).generate(torch.arange(500, 628)[None], 128, drafts=False)
print(held("VmHWM") - before)"""


def _endless(model):
    model.config = replace(model.config, end_token=None, stop_tokens=())
    return model.eval()


def _decoding(model, ids, tokens=TOKENS, **options):
    return lambda: model.generate(ids, tokens, **{"drafts": False} | options)


def _ids(model, words):
    return torch.tensor([tokenizers.Tokenizer.from_str(model.tokenizer_json).encode(words).ids])


def _against_llama_cpp(inputs, name, feature, model, kind, target=None):
    for rows in (1, 32) if inputs.llama_cpp and name == SMOLLM else (1,) * bool(inputs.llama_cpp):
        tokens = TOKENS if rows == 1 else 16
        ids = _ids(model, text(9999))[0, : rows * tokens].view(rows, tokens)
        given = inputs.llama_cpp, inputs.gguf(name, kind), rows, tokens, tokens
        peer = {"theirs": lambda: llama_cpp.decoding_seconds(*given)}
        model.generate(ids, 4, drafts=False)
        ours, theirs = race({"ours": _decoding(model, ids, tokens)}, 3, 0, peer).values()
        size = SIZE if rows == 1 else "32 × (16 + 16) tokens"
        least = target if rows == 1 else None
        yield Row(feature, "Python", size, ours, f"llama.cpp {kind.upper()}", theirs, target=least)


def _drafts(title, model, quoting):
    for feature, words, options, target in [
        ("quoting", quoting, {}, 2),
        ("free text", "Once upon a time", {"temperature": 0.8, "seed": 0}, 0.97),
    ]:
        ids = _ids(model, words)
        runs = {
            "ours": _decoding(model, ids, drafts=True, **options),
            "no drafts": _decoding(model, ids, **options),
        }
        assert torch.equal(runs["ours"](), runs["no drafts"]())
        size = f"{ids.shape[1]} + 128 tokens"
        yield raced(f"{title}, drafts on {feature}", size, runs, 3, 0, target=target)


def _released(inputs, name, title, quoting, lead):
    folder, book = inputs.model(name), inputs.book(8000)
    small = _endless(loopfold.load(folder, int8=True))
    yield from _against_llama_cpp(inputs, name, f"{title} in int8", small, "q8_0", 1.3)
    yield from _drafts(f"{title} in int8", small, quoting)
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, folder]))
    each = peak / cost(small.config).parameters
    feature = f"{title} in int8, peak memory"
    yield Row(feature, "script", SIZE, each, "one byte", 1, "B a weight", 1 / 1.3)
    options = {"data": book, "context": 1024, "quiet": True}
    exact, rounded = (loopfold.evaluate(folder, int8=on, **options)["loss"] for on in (False, True))
    feature, note = f"{title} in int8, loss", f"{rounded / exact - 1:+.2%}"
    yield Row(feature, "Python", "8 kB", rounded, "float32", exact, "nats", 1 / 1.005, note)

    loaded = _endless(loopfold.load(folder))
    ids = _ids(loaded, text(9999))[:, :TOKENS]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    greedy = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    texts = []
    runs = {
        "ours": lambda: texts.append(_decoding(loaded, ids)()),
        "transformers": lambda: texts.append(theirs.generate(ids, pad_token_id=0, **greedy)),
    }
    loaded.generate(ids, 4, drafts=False), theirs.generate(ids, max_new_tokens=1, pad_token_id=0)
    row = raced(f"{title}, exact", SIZE, runs, 1, 0, target=lead)
    yield row._replace(note="the same text" if torch.equal(*texts) else "ANOTHER TEXT")
    theirs = None
    yield from _against_llama_cpp(inputs, name, f"{title}, exact", loaded, "bf16")
    yield from _drafts(f"{title}, exact", loaded, quoting)
    if lead:
        opened = _endless(open_model(folder, loopfold.LanguageModel, to_decode=True))
        runs = {"ours": _decoding(loaded, ids), "as the command opens it": _decoding(opened, ids)}
        yield raced(f"{title}, exact, through load", SIZE, runs, 3, 0, target=1)


def smollm(inputs):
    passage = " ".join(sentences(6, seed=1))
    quoting = f"Text: {passage}\n\nThe same text again: {passage[:30]}"
    yield from _released(inputs, SMOLLM, "SmolLM2", quoting, None)
    model = _endless(loopfold.load(inputs.model(SMOLLM), int8=True))
    long, short = torch.randint(8000, (1, 4000)), torch.randint(8000, (63, 16))
    both = torch.cat([long, torch.nn.functional.pad(short, (4000 - 16, 0))])
    mask = torch.arange(4000) >= torch.tensor([[0]] + 63 * [[4000 - 16]])
    runs = {
        "ours": _decoding(model, both, 16, attention_mask=mask),
        "the two groups apart": lambda: [_decoding(model, ids, 16)() for ids in (long, short)],
    }
    yield raced("unequal prompts", "4,000 and 63 × 16 tokens", runs, 1, 0, target=1 / 1.2)


def granite(inputs):
    passage = " ".join(sentences(6, seed=1)).replace(" is ", " are ", 2).replace("the", "teh", 2)
    request = f"Correct the mistakes in this text, and give only the text:\n{passage}"
    messages = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": request}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(GRANITE))
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    yield from _released(inputs, GRANITE, "Granite", prompt, 4)


def layouts(inputs):
    """Every weight is drawn, since outputs that start at zero would send all visits one way."""

    def decoding(config, tokens=TOKENS):
        model = _endless(loopfold.LanguageModel(replace(config, init="moeut")))
        return _decoding(model, torch.randint(4096, (1, TOKENS)), tokens)

    def config(layout, width):
        return loopfold.ModelConfig(layout=layout, width=width, vocab_size=4096)

    tiny = decoding(config("1-2x4e/2-1", 64))
    by_block = mock.patch.object(native_decoder, "can_bind", lambda *_: False)(tiny)
    runs = {"ours": tiny, "a call for each block": by_block}
    row = raced("decoding 1-2x4e/2-1 at width 64", SIZE, runs, 9, target=5)
    yield row._replace(note=f"{TOKENS / row.ours:,.0f} tokens a second")
    runs = {"ours": decoding(config("2-8/4-2", 512)), "our flat 12": decoding(config("12", 512))}
    yield raced("decoding 2-8/4-2 at width 512", SIZE, runs)
    sparse, dense = (decoding(loopfold.preset(name)) for name in ("moeut-244m", "dense-244m"))
    yield raced("decoding moeut-244m", SIZE, {"ours": sparse, "our dense-244m": dense}, 1, 0)
