"""`loopfold generate`"""

import logging
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from loopfold.errors import require
from loopfold.inference.decoding import continue_rows
from loopfold.jobs.opening import open_model, with_tokenizer
from loopfold.jobs.options import Generate, Result, takes

log = logging.getLogger(__name__)


@takes(Generate)
def generate(options: Generate) -> Result:
    """`texts` holds each prompt with its continuation, and `text` the first of them."""
    opened = open_model(options.model, options.device, options.loops)
    model, tokenizer = with_tokenizer(opened, options.model)
    require(
        all(prompt == prompt.encode(errors="replace").decode() for prompt in options.prompt),
        "the prompt is not valid Unicode; check the terminal's encoding",
    )
    prompts = tokenizer.encode([prompt.replace("\r\n", "\n") for prompt in options.prompt])
    context = model.config.context
    if too_long := sum(len(ids) > context for ids in prompts):
        log.warning(
            "%d of the prompts passed the model's context, so it read only the last %d tokens.",
            *(too_long, context),
        )
    rows = [torch.tensor(ids, dtype=torch.long, device=model.head.weight.device) for ids in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    seed = torch.Generator().seed() >> 1 if options.seed is None else options.seed
    continued = continue_rows(model, ids, ids >= 0, replace(options, seed=seed), options.loops)

    texts = []
    for text, prompt, new in zip(
        options.prompt, prompts, continued[:, ids.shape[1] :].tolist(), strict=True
    ):
        # Decoded together, since a token's spacing may depend on the one before it.
        texts.append(text + tokenizer.decode(prompt + new)[len(tokenizer.decode(prompt)) :])
    return {"text": texts[0], "texts": texts, "seed": seed}
