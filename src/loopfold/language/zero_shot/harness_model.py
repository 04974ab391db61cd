"""A language model behind the interface of lm-evaluation-harness."""

from collections.abc import Sequence
from typing import Any

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import LoopsOrAuto, depth_of
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require_extra
from loopfold.language.streaming import continue_texts
from loopfold.language.zero_shot.likelihoods import Pair, log_likelihoods
from loopfold.models.language import LanguageModel
from loopfold.progress import progress

require_extra("lm-eval", "HarnessLM", "lm_eval")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

BATCH_SIZE = 16  # in generation
DEFAULT_NEW_TOKENS = 256  # the harness's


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
        return self._text.end

    @property
    def prefix_token_id(self) -> int:
        start = self.model.config.start_token
        return self._text.end if start is None else start

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        start = None if add_special_tokens is False else self.model.config.start_token
        return self._text.encode_prompt(string, start)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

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
        return [sum(next(scores)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike: dict[tuple[Sampling, tuple[str, ...]], list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(_settings(request.args[1]), []).append(number)
        prompts = [self.tok_encode(one.args[0]) or [self.prefix_token_id] for one in requests]
        texts: dict[int, str] = {}
        with progress("generating", self.quiet) as report:
            for (sampling, stops), numbers in alike.items():
                for first in range(0, len(numbers), BATCH_SIZE):
                    some = numbers[first : first + BATCH_SIZE]
                    batch, decode = [prompts[number] for number in some], self._text.decode
                    made = continue_texts(self.model, decode, batch, sampling, self._depth, stops)
                    texts.update(zip(some, made, strict=True))
                    report(len(texts) / len(requests), "")
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        with progress("scoring", self.quiet) as report:
            return log_likelihoods(self.model, pairs, self._depth, report)


def _settings(asked: dict[str, Any]) -> tuple[Sampling, tuple[str, ...]]:
    samples = asked.get("do_sample", bool(asked.get("temperature")))
    sampling = Sampling(
        max_new_tokens=asked.get("max_gen_toks", asked.get("max_new_tokens", DEFAULT_NEW_TOKENS)),
        temperature=asked.get("temperature", 1.0) if samples else 0.0,
        top_k=asked.get("top_k") or None,
        top_p=asked.get("top_p", 1.0),
    )
    until = asked.get("until") or ()
    return sampling, tuple(filter(None, [until] if isinstance(until, str) else until))
