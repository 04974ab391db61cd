"""A kind of attention of your own. Run this file, or give it to any command as --plugin."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import loopfold


@dataclass(frozen=True, kw_only=True)
class Tempered(loopfold.Heads):
    """Attention with a learned temperature for each head."""

    kind: str = "tempered"
    temperature: float = 1.0  # at the start

    def cost(self, width):
        assert self.heads  # a model's config has filled it in
        dense = super().cost(width)
        return dense._replace(parameters=dense.parameters + self.heads)


@loopfold.register_part(Tempered)
class TemperedAttention(loopfold.DenseAttention):
    def __init__(self, width, config, scales):
        super().__init__(width, config, scales)
        self.log_temperature = torch.nn.Parameter(
            torch.full([self.heads], config.temperature).log()
        )

    def mix(self, q, k, v, scope):
        """Attends over [batch, heads, sequence, size]; k and v begin with the cached ones."""
        return super().mix(q / self.log_temperature.exp()[:, None, None], k, v, scope)


if __name__ == "__main__":
    loopfold.check_laws(Tempered(heads=2))

    out = Path(tempfile.mkdtemp())
    text = out / "text.txt"
    text.write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(2000)))
    stage = loopfold.StageConfig(attention=Tempered(heads=2, temperature=0.5))
    mine = loopfold.ModelConfig(layout="1x2", width=32, vocab_size=300, context=32, stages=(stage,))
    study = loopfold.compare(
        {"mine": mine, "usual": "1x2,heads=2"},
        data=text,
        steps=60,
        seeds=2,
        out=out / "study",
    )
    print(study["summary"])
    print(loopfold.generate(out / "study/runs/mine/seed-0", prompt="12 and", stop="\n")["texts"][0])
