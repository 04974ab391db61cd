"""Our dense training step with Llama's parts, against transformers' Llama with equal weights."""

from unittest import mock

import torch
import transformers

import loopfold
from benchmarks.measure import race, set_up, training_step
from loopfold.kernels import dense

NAMES = {
    "input.embedding": "model.embed_tokens",
    "trunk.stages.0.blocks": "model.layers",
    "trunk.norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    **{f"attention.{p}": f"self_attn.{p[0]}_proj" for p in ("query", "key", "value", "output")},
    **{f"feed_forward.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def twins(layers, width, heads, key_heads, hidden, vocabulary):
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            intermediate_size=hidden,
            vocab_size=vocabulary,
            rms_norm_eps=1e-5,
            use_cache=False,
        )
    )
    stage = loopfold.StageConfig(
        attention=loopfold.Attention(heads=heads, key_heads=key_heads, query_key_norm=False),
        feed_forward=loopfold.MLP(hidden=hidden, activation="silu", gated=True),
    )
    ours = loopfold.LanguageModel(
        loopfold.ModelConfig(
            layout=str(layers), width=width, vocab_size=vocabulary, stages=stage, embed_scale=1
        )
    )
    weights = theirs.state_dict()
    ours.load_state_dict({name: weights[their_name(name)] for name in ours.state_dict()})
    return ours, theirs


def their_name(name):
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


def main():
    set_up()
    windows = torch.randint(8000, (4, 1025))
    models = twins(layers=8, width=512, heads=8, key_heads=8, hidden=1408, vocabulary=8000)
    ours, theirs = (training_step(model, windows) for model in models)

    def ours_on_blas():
        with mock.patch.object(dense, "beats_blas", lambda: False):
            ours()

    seconds = race({"ours": ours, "ours on BLAS": ours_on_blas, "transformers": theirs}, rounds=5)
    for name, took in seconds.items():
        print(f"{name}: {took:.2f} s, ratio {took / seconds['transformers']:.2f}")


if __name__ == "__main__":
    main()
