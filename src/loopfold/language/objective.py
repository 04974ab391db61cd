"""The objectives of a language model: next-token prediction, and distillation from a teacher."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.sampling import Sampling
from loopfold.data.text.hold_out import MAX_HELD_OUT
from loopfold.data.text.store import Mixture, Split
from loopfold.data.text.windows import MixedWindows, targets_of, windows_to_learn
from loopfold.errors import LoopfoldError
from loopfold.kernels.rowwise import IGNORED
from loopfold.language.scoring import (
    document_starts,
    learnt_rows,
    model_inputs,
    report_left_out,
    score,
    states_at_once,
    summed_loss,
    text_metrics,
)
from loopfold.language.streaming import continue_texts
from loopfold.models.language import LanguageModel
from loopfold.training.objective import Loss, Objective, loss_of_passes

PROMPTS = "The", "It was a", "In the"  # not from the data, since a report is passed around
PROMPT_TOKENS, NEW_TOKENS = 16, 64
SCALES_RATE = 30.0  # the learning rate of a loop's scales, as a multiple of the weights'
ADAPTERS_RATE = 10.0  # likewise


class TokenBatch(NamedTuple):
    windows: Tensor  # [batch, context + 1]
    loops: tuple[int, ...]


class NextToken(Objective):
    """Trains a language model to predict the next token of a mixture's text."""

    model: LanguageModel
    metric = "bits_per_byte"
    compiled_methods: tuple[str, ...] = ("head_loss",)
    has_edges = False  # whether windows mark where their documents open
    skips_tokens = False  # whether they mark tokens that are not learnt
    scored_tokens = MAX_HELD_OUT  # of the held-out text, at each validation

    def __init__(
        self, model: LanguageModel, mixture: Mixture, batch_size: int, seed: int, context: int
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.mixture, self.context = mixture, context
        cut = partial(windows_to_learn, config=model.config)
        self.train_windows = MixedWindows(mixture, context, cut)
        self._held_out = {id(store.valid): cut(store.valid, context) for store in mixture.stores}
        every = [*self.train_windows.sources, *self._held_out.values()]
        self.left_out = report_left_out(every, context)
        self.has_edges = any(own.has_edges for own in every)
        self.skips_tokens = any(own.split.answers or own.start is not None for own in every)
        self.distinct_examples = len(self.train_windows)

    def batch(self, step: int, indices: range) -> TokenBatch:
        windows = self.train_windows.shuffled(self.seed, self.example_numbers(step, indices))
        return TokenBatch(windows, self.loops_at(step))

    def forward(self, batch: TokenBatch) -> Loss:
        model, loops = self.model, batch.loops
        inputs, starts, targets, count = self.split(batch)
        if model.config.stages[-1].loop.scores_passes:
            x = model.input(inputs, None, None, document_start=starts)
            return loss_of_passes(model, x, None, loops, targets.flatten(), document_start=starts)
        hidden, aux_loss = model.hidden(inputs, None, loops, document_start=starts)
        return Loss(self.head_loss(hidden, targets), count, aux_loss * count)

    def split(self, batch: TokenBatch) -> tuple[Tensor, Tensor | None, Tensor, Tensor | int]:
        """Returns the inputs, their `document_start`, the targets, and how many are learnt."""
        config, windows = self.model.config, batch.windows
        if not self.skips_tokens:
            inputs, targets = windows[:, :-1], windows[:, 1:]
            return inputs, document_starts(config, inputs), targets, targets.numel()
        targets = targets_of(windows, IGNORED)
        return *model_inputs(config, windows, self.has_edges), targets, (targets >= 0).sum()

    def head_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return summed_loss(self.model, hidden, targets)

    def validate(self, micro_batch: int) -> dict[str, float]:
        return self.mixture.held_out_scores(partial(self._scores, micro_batch), self.metric)

    def _scores(self, micro_batch: int, split: Split) -> dict[str, float]:
        windows = self._held_out[id(split)]
        most = self.scored_tokens // windows.context + len(split.spans)
        nats, tokens = score(self.model, windows.in_order(micro_batch, most), split.end, None)
        return text_metrics(nats, tokens, tokens * split.bytes_per_token)

    def lr_multipliers(self) -> dict[Tensor, float]:
        """Raises the rate of a loop's scales, which start at zero and would stay near it.

        Beside a frozen model the run's rate is that of the adapters, so other weights get less.
        """
        usual, multipliers = 1 if self.stores_frozen else 1 / ADAPTERS_RATE, dict[Tensor, float]()
        for name, weight in self.model.named_parameters():
            if name.endswith(("repeat_scales", "inject.scale")):
                multipliers[weight] = usual * SCALES_RATE
            elif not (".adapters." in name and weight.ndim == 2):
                multipliers[weight] = usual
        return multipliers

    def samples(self) -> list[tuple[str, str]]:
        room = self.model.config.context
        size = min(PROMPT_TOKENS, (room + 1) // 2)
        prompts = [self._prompt(text)[:size] for text in PROMPTS]
        sampling = Sampling(max_new_tokens=min(NEW_TOKENS, room - size), seed=0)
        tokenizer = self.mixture.tokenizer
        texts = continue_texts(self.model, tokenizer, prompts, sampling, None)
        return list(zip(map(tokenizer.decode, prompts), texts, strict=True))

    def _prompt(self, text: str) -> list[int]:
        """Encodes a sample's prompt. If the tokenizer cannot, the model begins a document."""
        tokenizer, ids = self.mixture.tokenizer, []
        with suppress(LoopfoldError):
            ids = tokenizer.encode_prompt(text, self.model.config.start_token)
        return ids or [tokenizer.end]


class DistilledNextToken(NextToken):
    """Distils a teacher: the loss is the KL divergence from the teacher's predictions.

    Conversations are there for their answers to be learnt, so half of the loss is then theirs.
    """

    compiled_methods = ()

    def __init__(self, teacher: LanguageModel, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._teacher = (teacher,)  # not a submodule, so that it is not checkpointed
        self.has_answers = any(store.train.answers for store in self.mixture.stores)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        self._teacher[0]._apply(function)  # it follows the student to its device
        return super()._apply(function, recurse)

    def forward(self, batch: TokenBatch) -> Loss:
        model, (teacher,) = self.model, self._teacher
        inputs, document_start, targets, count = self.split(batch)
        hidden, aux_loss = model.hidden(inputs, None, batch.loops, document_start=document_start)
        with torch.no_grad():
            wanted = teacher.hidden(inputs, document_start=document_start).hidden
        columns = learnt_rows(targets, hidden, wanted)
        size, total = states_at_once(model, columns[1]), []
        for learnt, ours, theirs in zip(*(column.split(size) for column in columns), strict=True):
            with torch.no_grad():
                goal = teacher.head(theirs).float().log_softmax(1)
            guess = model.head(ours).float().log_softmax(1)
            divergence = F.kl_div(guess, goal, reduction="none", log_target=True).sum(1)
            if self.has_answers:
                divergence = (divergence + F.nll_loss(guess, learnt, reduction="none")) / 2
            total.append((divergence * (learnt >= 0)).sum())
        return Loss(torch.stack(total).sum(), count, aux_loss * count)
