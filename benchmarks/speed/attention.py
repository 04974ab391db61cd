"""Times a training step with each kind of attention, against dense softmax.

The model has four blocks of width 128 and a vocabulary of bytes. A step is forward, backward,
clipping and AdamW on about 4,096 tokens.
"""

import torch
import torch.nn.functional as F

import loopfold
from benchmarks.speed.rows import raced
from loopfold import Attention, StickBreaking, Window


def _step(part, length, two_sided=False, document=None):
    encoder = loopfold.EncoderConfig(head=loopfold.Head(task="masked")) if two_sided else None
    stage = loopfold.StageConfig(attention=part)
    config = loopfold.ModelConfig(
        layout="4", width=128, vocab_size=256, context=length, stages=stage, encoder=encoder
    )
    model = (loopfold.Encoder if two_sided else loopfold.LanguageModel)(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(256, (4096 // length, length))
    document_start = document and (torch.arange(length) // document * document).expand(ids.shape)

    def step():
        logits = (
            model.head(model.hidden(ids, document_start=document_start).hidden)
            if document
            else model(ids).logits
        )
        F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def attention(inputs):
    for feature, part, length, most, options in [
        ("a window of 64", Window(span=64), 4096, 0.35, {}),
        ("documents of 256", Attention(), 4096, None, {"document": 256}),
        ("stick-breaking", StickBreaking(), 100, 1.3, {}),
        ("stick-breaking", StickBreaking(), 1024, 2, {}),
        ("two-sided stick-breaking", StickBreaking(), 100, 1.3, {"two_sided": True}),
        ("two-sided stick-breaking", StickBreaking(), 1024, 2, {"two_sided": True}),
    ]:
        full = _step(Attention(), length, options.get("two_sided", False))
        runs = {"ours": _step(part, length, **options), "our full softmax": full}
        yield raced(
            f"a step with {feature}", f"{length:,} tokens", runs, 5, target=most and 1 / most
        )
