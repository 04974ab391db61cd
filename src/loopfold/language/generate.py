"""`loopfold generate`"""

from dataclasses import replace

import torch

from loopfold.config.options import Result, takes
from loopfold.config.schedule import depth_of
from loopfold.errors import require
from loopfold.interop.opening import as_kind, open_model, tokenizer_of
from loopfold.language.options import Generate
from loopfold.language.streaming import continue_texts
from loopfold.models.language import LanguageModel
from loopfold.report.text import BETWEEN_TEXTS, show


@takes(Generate)
def generate(options: Generate) -> Result:
    """`texts` holds each prompt with its continuation, and `text` the first of them."""
    require(
        all(prompt == prompt.encode(errors="replace").decode() for prompt in options.prompt),
        "the prompt is not valid Unicode; check the terminal's encoding",
    )
    opened = open_model(options.model, options.device, options.loops)
    model = as_kind(opened, LanguageModel, options.model)
    tokenizer = tokenizer_of(model, options.model)
    depth = depth_of(model.config, options.loops, options.threshold)
    prompts = [
        tokenizer.encode_prompt(prompt.replace("\r\n", "\n"), model.config.start_token)
        for prompt in options.prompt
    ]
    seed = torch.Generator().seed() >> 1 if options.seed is None else options.seed
    unshown = [options.prompt[0]]  # until the first piece, so that a refusal or a note comes before

    def on_text(row: int, piece: str) -> None:
        if options.stream and row == 0:
            show("".join(unshown) + piece, end="")
            unshown.clear()

    stop_tokens = (*options.stop_tokens, *tokenizer.unseen(options.stop))
    sampling = replace(options, seed=seed, stop_tokens=stop_tokens)
    new = continue_texts(model, tokenizer.decode, prompts, sampling, depth, options.stop, on_text)
    texts = [prompt + text for prompt, text in zip(options.prompt, new, strict=True)]
    if options.stream:
        show(BETWEEN_TEXTS.join(["".join(unshown), *texts[1:]]))
    return {"text": texts[0], "texts": texts, "seed": seed}
