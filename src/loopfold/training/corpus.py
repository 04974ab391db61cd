"""From the options that name some text to its token store."""

import hashlib
import logging
from pathlib import Path

from loopfold.config.overrides import DEFAULT_VOCABULARY
from loopfold.config.records import differences
from loopfold.data.files.sources import find_files, fingerprint
from loopfold.data.text.rendering import start_before_samples
from loopfold.data.text.store import (
    Store,
    build_store,
    claim_folder,
    is_store,
    open_store,
)
from loopfold.data.text.token_files import is_token_file
from loopfold.data.text.tokenising import name_files
from loopfold.data.text.tokenizer import Tokenizer, given_tokenizer, train_bpe
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.training.distributed.group import world
from loopfold.training.options import CorpusOptions

log = logging.getLogger(__name__)


class Corpus:
    """The text that some options name: files to tokenise, or a store that is ready."""

    def __init__(
        self,
        options: CorpusOptions,
        default_vocabulary: int = DEFAULT_VOCABULARY,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`tokenizer` is a model's, which leaves no choice."""
        self.options, self.name, self.tokenizer = options, "", tokenizer
        self.ready = next(filter(is_store, options.data), None)
        if self.ready:
            others = options.data[1:], options.valid, options.field, options.tokenizer
            require(
                not any(others) and not (options.vocab_size or options.encoding),
                f"{self.ready} is tokenised already, so it takes no other --data, --valid, "
                "--field, --encoding, --tokenizer or --vocab-size; give those to prepare",
            )
            store = open_store(self.ready)
            if tokenizer:
                require_tokenizer(store, tokenizer, self.ready)
            self.source = store.source
            return
        require(
            options.out.resolve() not in [path.resolve() for path in options.data if path.is_dir()],
            f"{options.out} holds the data, so it cannot be --out too; name a folder inside it",
        )
        self.valid = find_files(options.valid, skip=[options.out])
        self.train = _without(find_files(options.data, skip=[options.out]), self.valid)
        name = options.tokenizer or "bpe"
        self.tokenizer = tokenizer or (None if name == "bpe" else given_tokenizer(name))
        for path in () if self.tokenizer else (*self.train, *self.valid):
            require(
                not is_token_file(path, options.field),
                f"{path} holds token ids; give the --tokenizer that made them",
            )
        self.bpe_files = self.train
        if self.tokenizer and name != "bytes":  # known by its content, like the data
            name = hashlib.sha256(self.tokenizer.to_json().encode()).hexdigest()[:16]
        self.source = {
            "data": _fingerprint(self.train),
            "valid": _fingerprint(self.valid) if self.valid else None,
            "field": options.field,
            "encoding": options.encoding,
            "tokenizer": name,
            "vocab_size": None if self.tokenizer else options.vocab_size or default_vocabulary,
        }

    def store(self, folder: Path) -> Store:
        """The ready store, or the one in `folder`, which is built if there is none."""
        if self.ready:
            return open_store(self.ready)
        if world().on_rank_zero(lambda: is_store(folder)):
            existing = open_store(folder)
            changed = ", ".join(name for name, *_ in differences(existing.source, self.source))
            require(
                not changed,
                f"{folder} was prepared with another {changed}; delete it, or use another --out",
            )
            self.source = existing.source
            return existing
        world().on_rank_zero(lambda: self._build(folder))
        return open_store(folder)

    def _build(self, folder: Path) -> None:
        claim_folder(folder)
        train, field, encoding = self.train, self.options.field, self.options.encoding
        log.info("Tokenising %s.", name_files(train))
        with progress("tokenising", self.options.quiet) as report:
            tokenizer = self.tokenizer or train_bpe(
                self.bpe_files, field, self.source["vocab_size"], encoding
            )
            build_store(
                folder,
                tokenizer,
                train,
                self.valid,
                field,
                self.source,
                report,
                encoding,
                self.name,
            )


def require_tokenizer(
    store: Store, tokenizer: Tokenizer, folder: Path, owner: str = "the model's"
) -> None:
    require(
        store.tokenizer.to_json() == tokenizer.to_json(),
        f"{folder} was prepared with another tokenizer than {owner}; give the text itself",
    )
    own, wanted = store.tokenizer.chat, tokenizer.chat
    require(
        not (store.train.answers and wanted) or (own and own.source) == (wanted and wanted.source),
        f"{folder} was prepared with another chat template than {owner}; give the text itself",
    )
    start, answers = start_before_samples(tokenizer), store.train.answers
    require(
        start is None or not answers or store.train.tokens[answers.conversations[0, 0]] == start,
        f"{folder} was prepared without {owner} start token; give the text itself",
    )


def _fingerprint(files: list[Path]) -> str:
    indexes = (path.with_suffix(".idx") for path in files if path.suffix.lower() == ".bin")
    return fingerprint([*files, *filter(Path.is_file, indexes)])


def _without(train: list[Path], valid: list[Path]) -> list[Path]:
    held_out = {path.resolve() for path in valid}
    return [path for path in train if path.resolve() not in held_out] or train
