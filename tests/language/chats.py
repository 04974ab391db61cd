"""Conversations, and a model with a chat template."""

import json

import tokenizers
import torch

import loopfold
from loopfold.data.text.store import open_store

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n<turn>{{ m.role }}\n"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def make_instruct(trained, folder, template=TEMPLATE, **settings):
    """Saves a model with random weights, whose tokenizer files are as transformers has them."""
    backend = tokenizers.Tokenizer.from_file(str(trained / "tokenizer.json"))
    backend.add_special_tokens(["<turn>", "<over>"])
    settings = {"layout": "1", "width": 16, "vocab_size": 302, "context": 99} | settings
    model = loopfold.LanguageModel(loopfold.ModelConfig(**settings))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.tokenizer_json = backend.to_str()
    loopfold.save(model, folder)
    if template:
        tokens = {"bos_token": "<|endoftext|>", "eos_token": {"content": "<over>"}}
        (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"sep_token": "<turn>"}))
        (folder / "chat_template.jinja").write_text(template)
    return folder


def learnt_texts(folder, side="valid"):
    """Returns each sample up to the end of its last answer, with what is learnt of it."""
    store = open_store(folder)
    split, backend = getattr(store, side), tokenizers.Tokenizer.from_str(store.tokenizer.to_json())
    found = []
    for start, _, stop in (row for span in split.spans for row in split.answers.within(*span)):
        ids = split.tokens[start:stop]
        both = ids, ids[split.answers.learnt(start, stop)]
        found.append(tuple(backend.decode(own.tolist(), False) for own in both))
    return found
