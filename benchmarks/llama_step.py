"""Our dense training step with Llama's parts, against transformers' Llama with equal weights.

The model has 8 layers, width 512, an MLP of 1,408 and a vocabulary of 8,000. A step is forward,
backward, clipping and AdamW on 4 × 1,024 tokens. Ours is also timed on torch's BLAS, as it runs on
processors other than AMD's.
"""

import tempfile
from unittest import mock

import torch
import transformers

import loopfold
from benchmarks.measure import race, set_up, training_step
from loopfold.kernels import dense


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
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return loopfold.load(folder), theirs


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
