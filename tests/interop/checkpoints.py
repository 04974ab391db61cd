"""Tiny checkpoints that transformers saves."""

import json

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
SIZES = {
    "Bert": BERT,
    "Roberta": BERT | {"type_vocab_size": 1},
    "XLMRoberta": BERT,
    "Albert": BERT
    | {"embedding_size": 8, "num_hidden_layers": 5, "num_hidden_groups": 2, "inner_group_num": 2},
    "MPNet": BERT,
    "ModernBert": BERT
    | {"num_hidden_layers": 4, "local_attention": 6, "pad_token_id": 1}
    | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "Funnel": {"d_model": 16, "n_head": 2, "d_head": 6, "d_inner": 24, "block_sizes": [2, 1, 2]},
}
UNTYPED = ("DistilBert", "Roberta", "MPNet", "ModernBert")
WORDS = [
    "a",
    "cafe",
    "café",
    "Cafe",
    "The",
    "##s",
    "!",
    "the",
    "中",
    "##文",
    "query",
    ":",
    "[",
    "]",
]
TEXTS = ["The Cafés!", "a zoo 中文", "the cafe " * 9 + "!", "a"]


def saved(folder, family="Bert", head="ForSequenceClassification", **settings):
    config = getattr(transformers, f"{family}Config")(vocab_size=40, **SIZES[family] | settings)
    model = getattr(transformers, family + head)(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm.weight" in name.lower()), 0.3)
    model.save_pretrained(folder)
    return model


def require_match(theirs, ours, tokens=13, types=True):
    ids, mask = torch.randint(5, 40, (4, tokens)), torch.ones(4, tokens, dtype=torch.long)
    for row in range(1, 4):
        mask[row, max(5, tokens - 3 * row) :] = 0
    given = {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask}
    if types:
        given["token_type_ids"] = (torch.arange(tokens) > 3).long().repeat(4, 1)
        given["token_type_ids"][:, 0] = 2 * (theirs.config.model_type == "funnel")
    if "Choice" in type(theirs).__name__:
        given = {name: tensor.view(2, 2, -1) for name, tensor in given.items()}
    with torch.no_grad():
        is_funnel = theirs.config.model_type == "funnel"  # whose padding changes its outputs
        expected, found = (
            _row_by_row(theirs, given) if is_funnel else theirs(**given),
            ours(**given),
        )
    names = {"last_hidden_state": "hidden", "prediction_logits": "logits"}
    for name in set(expected) - {"pooler_output", "seq_relationship_logits", "sop_logits"}:
        a, b = getattr(found, names.get(name, name)), expected[name]
        real = (
            mask.bool()
            if a.shape[:2] == mask.shape and "Sequence" not in type(theirs).__name__
            else ...
        )
        if is_funnel and real is ... and a.ndim == 3:  # a shorter row has fewer folded states
            real = b.ne(0).any(2)
        assert_close(a[real], b[real], atol=1e-4, rtol=0)


def _row_by_row(theirs, given):
    """The outputs for each row alone and without its padding, joined as those of a batch."""
    shape = given["input_ids"].shape
    rows, found = {name: tensor.flatten(0, -2) for name, tensor in given.items()}, []
    for row, length in enumerate(rows["attention_mask"].sum(1)):
        size = [1] * (len(shape) - 1)
        found.append(theirs(**{k: t[row, :length].view(*size, -1) for k, t in rows.items()}))
    joined = {name: pad_sequence([out[name][0] for out in found], True) for name in found[0]}
    return {name: t.view(shape[:2]) if len(shape) == 3 else t for name, t in joined.items()}


def with_tokenizer(folder, **settings):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, **settings).save_pretrained(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
