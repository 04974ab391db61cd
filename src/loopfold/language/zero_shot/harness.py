"""A language model behind the interface of lm-evaluation-harness.

lm-evaluation-harness's tasks and metrics, on its own data or on that of a local folder.
"""

from collections.abc import Sequence
from typing import Any

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import LoopsOrAuto, depth_of
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require, require_extra
from loopfold.interop.foreign_config import GENERATION
from loopfold.language.scoring import Pair, log_likelihoods
from loopfold.language.streaming import continue_texts, special_tokens_in
from loopfold.models.language import LanguageModel
from loopfold.progress import progress

require_extra("lm-eval", "HarnessLM", "lm_eval")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

BATCH_SIZE = 16  # in generation
DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 256, 50  # the harness's, and transformers'

_HONOURED = "until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"


class HarnessLM(TemplateLM):
    def __init__(
        self,
        model: LanguageModel,
        loops: LoopsOrAuto = None,
        threshold: float | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, LanguageModel) or model.tokenizer_json is None:
            raise LoopfoldError("give a language model with a tokenizer, as from loopfold.load")
        self.model, self.quiet = model, quiet
        self._depth = depth_of(model.config, loops, threshold)
        end = model.config.end_token
        self._text = Tokenizer.from_json(model.tokenizer_json, "its tokenizer", end)

    @property
    def eot_token_id(self) -> int:
        end = self.model.config.end_token
        return self._text.end if end is None else end

    @property
    def prefix_token_id(self) -> int:
        known = self.model.config.prefix_token, self.model.config.start_token
        return next((token for token in known if token is not None), self.eot_token_id)

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **others: Any,
    ) -> list[int]:
        require(not others, f"tok_encode does not take {', '.join(others)}")
        start = None if add_special_tokens is False else self.model.config.start_token
        return self._text.encode_prompt(string, start)[-(left_truncate_len or 0) :]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """A token that spans both texts is scored with the continuation.

        The harness would count it as context, and leave "d" after "like" no token to score.
        """
        # Spaces at the end of the context belong to the continuation, as in the harness.
        alone, whole = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        pairs = enumerate(zip(alone, whole, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(alone), len(whole)))
        return whole[:shared], whole[shared:]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        scores = self._score([(ids or [self.prefix_token_id], more) for _, ids, more in requests])
        for (texts, *_rest), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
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

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike: dict[tuple[Sampling, tuple[str, ...]], list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(self._settings(request.args[1]), []).append(number)
        prompts = [self.tok_encode(one.args[0]) or [self.prefix_token_id] for one in requests]
        texts: dict[int, str] = {}
        with progress("generating", self.quiet) as report:
            for (sampling, stops), numbers in alike.items():
                special = special_tokens_in(stops, self._text)
                for first in range(0, len(numbers), BATCH_SIZE):
                    some = numbers[first : first + BATCH_SIZE]
                    room = self.model.config.context - sampling.max_new_tokens
                    # The harness refuses so many new tokens. Here the context slides instead.
                    batch = [prompts[number][-max(0, room) :] for number in some]
                    decode = self._text.decode
                    made = continue_texts(
                        self.model, decode, batch, sampling, self._depth, stops, special=special
                    )
                    texts.update(zip(some, made, strict=True))
                    report(len(texts) / len(requests), "")
        for number, request in enumerate(requests):
            self.cache_hook.add_partial("generate_until", request.args, texts[number])
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        with progress("scoring", self.quiet) as report:
            return log_likelihoods(self.model, pairs, self._depth, report)

    def _settings(self, given: dict[str, Any]) -> tuple[Sampling, tuple[str, ...]]:
        asked: Any = normalize_gen_kwargs(given, DEFAULT_NEW_TOKENS)
        for name, value in asked.items():
            require(
                name in _HONOURED or value in (None, GENERATION.assumed.get(name)),
                f"the generation argument {name} is not supported; use {', '.join(_HONOURED)}",
            )
        stops = tuple(filter(None, asked["until"]))
        sampling = Sampling(
            max_new_tokens=asked["max_gen_toks"],
            temperature=float(asked.get("temperature", 1)) if asked["do_sample"] else 0.0,
            top_k=asked.get("top_k", DEFAULT_TOP_K) or None,
            top_p=asked.get("top_p", 1.0),
            stop_tokens=tuple(self._text.unseen(stops)),
        )
        return sampling, stops
