"""An objective of your own: a looped trunk learns to denoise waves, with a loss on every pass."""

import tempfile

import torch

import loopfold


class Denoiser(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        stage = loopfold.StageConfig(loop=loopfold.Loop(inject="add"))
        config = loopfold.ModelConfig(layout="1x3", width=width, stages=(stage,))
        self.trunk = loopfold.Trunk(config)
        self.input, self.head = torch.nn.Linear(1, width), torch.nn.Linear(width, 1)

    def forward(self, noisy):
        """Maps [batch, sequence] to a guess after each pass, [passes, batch, sequence]."""
        trace = loopfold.Trace()
        self.trunk(self.input(noisy[..., None]), trace=trace)
        states = torch.stack([state for _, state in trace.passes])
        return self.head(self.trunk.norm(states))[..., 0]


def wave(number):
    """Returns a noisy and a clean wave from the number alone, so that a run resumes exactly."""
    generator = torch.Generator().manual_seed(number)
    speed, phase = torch.rand(2, generator=generator)
    clean = torch.sin(0.3 * speed * torch.arange(32) + 6.3 * phase)
    return torch.stack([clean + 0.5 * torch.randn(32, generator=generator), clean])


class Denoising(loopfold.Objective):
    def batch(self, step, indices):
        return torch.stack([wave(number) for number in self.example_numbers(step, indices)], 1)

    def forward(self, batch):
        noisy, clean = batch
        errors = (self.model(noisy) - clean).square().mean(0)
        return loopfold.Loss(errors.sum(), errors.numel())

    def validate(self, micro_batch):
        held_out = torch.stack([wave(-number) for number in range(1, 65)], 1)
        noisy, clean = held_out.to(next(self.parameters()))
        return {"loss": (self.model(noisy)[-1] - clean).square().mean()}


if __name__ == "__main__":
    torch.manual_seed(0)
    recipe = loopfold.Recipe(learning_rate=0.01, batch_size=16)
    result = loopfold.fit(Denoising(Denoiser()), out=tempfile.mkdtemp(), steps=120, recipe=recipe)
    print(f"The squared error is {result['loss']:.3f}, from 0.25. See {result['report']}")
