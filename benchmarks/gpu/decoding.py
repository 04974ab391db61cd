"""Times greedy decoding at batch 1, with its prompt, on random weights of SmolLM2-135M's shape."""

import tempfile

import torch
import transformers

import loopfold
from benchmarks.gpu.timing import DEVICE, Row, at_least, print_profile, race

PROMPT_TOKENS, NEW_TOKENS = 128, 256
SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}


def decoding(wait_for_turn, data):
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = loopfold.load(folder).to(DEVICE, torch.bfloat16)
    theirs.to(DEVICE, torch.bfloat16)
    ids = torch.randint(SHAPE["vocab_size"], (1, PROMPT_TOKENS), device=DEVICE)

    def peer(**options):
        made = theirs.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
        assert made.shape[1] == PROMPT_TOKENS + NEW_TOKENS

    runs = {
        "ours": lambda: ours.generate(ids, NEW_TOKENS),
        # With a static cache, transformers compiles its step and replays it as a graph.
        "compiled": lambda: peer(cache_implementation="static"),
    }
    assert runs["ours"]().shape[1] == PROMPT_TOKENS + NEW_TOKENS
    runs["compiled"]()
    wait_for_turn()
    seconds = race(runs, rounds=3) | race({"eager": peer}, rounds=1, warm_up=0)
    print_profile("ours", runs["ours"])
    speeds = {name: NEW_TOKENS / took for name, took in seconds.items()}
    title = "Decoding against transformers' `generate`"
    return [
        Row("Decoding, SmolLM2-135M's shape", f"{speeds['ours']:,.0f} tokens a second"),
        *(
            at_least(
                f"{title}, {mode}",
                speeds["ours"] / speeds[mode],
                3,
                "{:.1f}×",
                f" its {speeds[mode]:.0f}",
            )
            for mode in ("eager", "compiled")
        ),
    ]
