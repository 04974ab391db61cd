"""Puts a language model behind the interface of lm-evaluation-harness."""

from collections.abc import Sequence
from typing import Any

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import LoopsOrAuto, depth_of
from loopfold.errors import LoopfoldError, require, require_extra
from loopfold.interop.foreign_config import GENERATION
from loopfold.language.scoring import Likelihood, Pair, log_likelihoods
from loopfold.language.streaming import continue_texts
from loopfold.models.base import Model
from loopfold.models.language import LanguageModel
from loopfold.progress import progress

require_extra("lm-eval", "HarnessLM", "lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

BATCH_SIZE = 16  # in generation
DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 256, 50  # the harness's, and transformers'

_HONOURED = "until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"


class HarnessLM(TemplateLM):
    """Adapts a language model to lm-evaluation-harness, as in `lm_eval.simple_evaluate(adapter)`.

    Args:
        model: A language model with a tokenizer, as from `loopfold.load`.
        loops: A loop count, one for each looped stage, or "auto". None keeps the layout's.
        threshold: With "auto", a higher one leaves the loop sooner.
        quiet: Whether to hide the progress bars.
    """

    def __init__(
        self,
        model: Model,
        loops: LoopsOrAuto = None,
        threshold: float | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, LanguageModel) or model.tokenizer_json is None:
            raise LoopfoldError("give a language model with a tokenizer, as from loopfold.load")
        self.model, self.quiet = model, quiet
        self._depth = depth_of(model.config, loops, threshold)
        self._text = model.corpus_tokenizer()

    @property
    def eot_token_id(self) -> int:
        """The id of the token that ends a text."""
        end = self.model.config.end_token
        return self._text.end if end is None else end

    @property
    def prefix_token_id(self) -> int:
        """The id of the token that stands for an empty context."""
        known = self.model.config.prefix_token, self.model.config.start_token
        return next((token for token in known if token is not None), self.eot_token_id)

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **others: Any,
    ) -> list[int]:
        """Returns the last `left_truncate_len` ids of a text, by default with its start token."""
        require(not others, f"tok_encode does not take {', '.join(others)}")
        start = None if add_special_tokens is False else self.model.config.start_token
        return self._text.encode_prompt(string, start)[-(left_truncate_len or 0) :]

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = True
    ) -> list[Likelihood]:
        """Returns each continuation's log-probability, and whether greedy decoding gives it."""
        return super().loglikelihood(requests, disable_tqdm=True)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """Splits the ids so that a token which spans both texts is scored with the continuation.

        The harness would count it as context, and leave "d" after "like" no token to score.
        """
        # Spaces at the end of the context belong to the continuation, as in the harness.
        alone, whole = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        pairs = enumerate(zip(alone, whole, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(alone), len(whole)))
        return whole[:shared], whole[shared:]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Likelihood]:
        scores = self._score([(ids or [self.prefix_token_id], more) for _, ids, more in requests])
        for (texts, *_rest), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = True
    ) -> list[float]:
        """Returns the log-probability of each whole text, in windows of the model's context."""
        limit, prefix = self.model.config.context, self.prefix_token_id
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), prefix, limit, 1))
            for request in requests
        ]
        scores = iter(self._score([make_disjoint_window(w) for text in texts for w in text]))
        sums = [sum(next(scores)[0] for _ in text) for text in texts]
        for request, total in zip(requests, sums, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return sums

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        """Returns the text that follows each prompt, up to one of its request's stop strings."""
        alike: dict[tuple[Sampling, tuple[str, ...]], list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(_sampling(request.args[1]), []).append(number)
        prompts = [self.tok_encode(one.args[0]) or [self.prefix_token_id] for one in requests]
        texts: dict[int, str] = {}
        with progress("generating", self.quiet) as report:
            for (sampling, stops), numbers in alike.items():
                # The harness refuses new tokens that fill the context. Here it slides instead.
                room = max(0, self.model.config.context - sampling.max_new_tokens)
                for first in range(0, len(numbers), BATCH_SIZE):
                    some = numbers[first : first + BATCH_SIZE]
                    batch = [prompts[number][-room:] for number in some]
                    made = continue_texts(
                        self.model, self._text, batch, sampling, self._depth, stops
                    )
                    texts.update(zip(some, made, strict=True))
                    report(len(texts) / len(requests), "")
        for number, request in enumerate(requests):
            self.cache_hook.add_partial("generate_until", request.args, texts[number])
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        with progress("scoring", self.quiet) as report:
            return log_likelihoods(self.model, pairs, self._depth, report)


def _sampling(given: dict[str, Any]) -> tuple[Sampling, tuple[str, ...]]:
    """Translates a request's generation arguments, and returns its stop strings beside them."""
    asked: Any = normalize_gen_kwargs(given, DEFAULT_NEW_TOKENS)
    for name, value in asked.items():
        require(
            name in _HONOURED or value in (None, GENERATION.assumed.get(name)),
            f"the generation argument {name} is not supported; use {', '.join(_HONOURED)}",
        )
    sampling = Sampling(
        max_new_tokens=asked["max_gen_toks"],
        temperature=float(asked.get("temperature", 1)) if asked["do_sample"] else 0.0,
        top_k=asked.get("top_k", DEFAULT_TOP_K) or None,
        top_p=asked.get("top_p", 1.0),
    )
    return sampling, tuple(filter(None, asked["until"]))
