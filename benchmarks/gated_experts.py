"""One expert layer of Granite 1B-A400M's shape, forward and backward, against transformers'.

It has 32 SwiGLU experts of width 512, of which 2,048 tokens of width 1,024 choose 8 each. Both
sides have the same random weights, and the router's work is counted.
"""

import torch
import transformers
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

import loopfold
from benchmarks.measure import race, set_up
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import BlockContext, SequenceInfo

TOKENS, WIDTH, HIDDEN, EXPERTS, ACTIVE = 2048, 1024, 512, 32, 8
SETTINGS = "eager", "grouped_mm"  # batched_mm would copy 100 GB of weights, one set for each route


def of_transformers(ours, setting):
    config = transformers.GraniteMoeConfig(
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_local_experts=EXPERTS,
        num_experts_per_tok=ACTIVE,
        experts_implementation=setting,
    )
    layer = GraniteMoeMoE(config)
    experts = {"experts.gate_up_proj": ours.up.mT, "experts.down_proj": ours.down.mT}
    layer.load_state_dict({"router.weight": ours.router.weight, **experts})
    return layer


def main():
    set_up()
    config = loopfold.SoftmaxMoE(experts=EXPERTS, active=ACTIVE, hidden=HIDDEN)
    ours, x = config.build(WIDTH, InitScales(1, 1)), torch.randn(1, TOKENS, WIDTH).requires_grad_()
    frame = SequenceInfo(torch.tensor([0]), torch.tensor([TOKENS]), TOKENS)

    def step(layer, *more):
        y = layer(x, *more)
        y = y[0] if more else y
        return torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])[0]

    runs = {"loopfold": lambda: step(ours, x, BlockContext(frame, frame))}
    for setting in SETTINGS:
        runs[setting] = lambda layer=of_transformers(ours, setting): step(layer)  # noqa: B008
        torch.testing.assert_close(runs[setting](), runs["loopfold"](), atol=1e-3, rtol=1e-3)
    seconds = race(runs, rounds=5, warm_up=1)
    for name, took in seconds.items():
        print(f"{name}: {took:.2f} s, {took / seconds['loopfold']:.2f}× our time")


if __name__ == "__main__":
    main()
