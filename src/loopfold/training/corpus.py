"""Turns the options that name a run's text into a mixture of token stores."""

import hashlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopfold.config.overrides import DEFAULT_VOCABULARY
from loopfold.config.presets import preset
from loopfold.config.records import differences, field_types
from loopfold.data.sources import find_files, fingerprint
from loopfold.data.text.chats import start_before_samples
from loopfold.data.text.store import (
    Mixture,
    Store,
    build_store,
    claim_folder,
    is_store,
    kept_apart,
    open_store,
)
from loopfold.data.text.tokenising import is_token_file, name_files
from loopfold.data.text.tokenizer import Tokenizer, given_tokenizer, train_bpe
from loopfold.errors import require
from loopfold.models.migrate import migrate_fingerprints
from loopfold.progress import progress
from loopfold.training.distributed.group import world
from loopfold.training.options import CorpusOptions, TextOptions, TextRunOptions
from loopfold.training.run_folder import LADDER, STUDY, Identity

log = logging.getLogger(__name__)


class Corpus:
    """One source of text: files to tokenise, or a store that is ready."""

    def __init__(
        self,
        options: CorpusOptions,
        default_vocabulary: int = DEFAULT_VOCABULARY,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Finds the files. A `tokenizer` is that of a model, and overrides the options."""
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
        """Returns the store that is ready, or the one in `folder`, which is built if need be."""
        if self.ready:
            return open_store(self.ready)
        if world().on_rank_zero(lambda: is_store(folder)):
            existing = open_store(folder)
            stored = migrate_fingerprints(existing.source, self.source)
            changed = ", ".join(name for name, *_ in differences(stored, self.source))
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
    """Refuses a store that was prepared with another tokenizer, chat template or start token."""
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


def _moves_with(store: Path, run: Path) -> bool:
    """Returns whether a store belongs to the run, or to a study that the run is part of."""
    owners = (run, *(up for up in run.parents if (up / STUDY).exists() or (up / LADDER).exists()))
    return any(store.is_relative_to(owner) for owner in owners)


def _fingerprint(files: list[Path]) -> str:
    indexes = (path.with_suffix(".idx") for path in files if path.suffix.lower() == ".bin")
    return fingerprint([*files, *filter(Path.is_file, indexes)])


def _without(train: list[Path], valid: list[Path]) -> list[Path]:
    held_out = {path.resolve() for path in valid}
    return [path for path in train if path.resolve() not in held_out] or train


class Sources:
    """All the text of a run. With weights or prepared folders, each path is a source of its own."""

    def __init__(
        self,
        options: TextRunOptions,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Finds the files. A `tokenizer` is that of a model, and overrides the options."""
        model = preset(options.preset) if options.preset else options.config
        default_vocabulary = (model and model.vocab_size) or DEFAULT_VOCABULARY
        given = CorpusOptions(**{n: getattr(options, n) for n in field_types(CorpusOptions)})
        paths, ready = given.data, list(filter(is_store, given.data))
        self.weights, self.names = options.weights, list(map(str, paths))
        require(
            len(self.weights) in (0, len(paths)),
            f"--weights has {len(self.weights)} numbers for the {len(paths)} paths in --data; give "
            "one for each",
        )
        require(all(self.weights), "a weight of 0 trains on nothing; leave that path out of --data")
        if len(paths) == 1 or not (self.weights or ready):
            self.corpora = [Corpus(given, default_vocabulary, tokenizer)]
            return
        require(
            len({path.resolve() for path in paths}) == len(paths),
            "a path is in --data twice; name it once, with a greater weight",
        )
        require(
            len(given.valid) in (0, len(paths)),
            f"with {len(paths)} sources, --valid takes one path for each, or none",
        )
        for path in ready[1:]:
            require_tokenizer(open_store(path), open_store(ready[0]).tokenizer, path, str(ready[0]))
        tokenizer = tokenizer or (open_store(ready[0]).tokenizer if ready else None)
        self.corpora = []
        for number, path in enumerate(paths):
            own = replace(given, data=(path,), valid=given.valid[number : number + 1])
            if path in ready and len(ready) < len(paths):  # these two are for the other sources
                own = replace(own, field=None, encoding=None)
            self.corpora.append(Corpus(own, default_vocabulary, tokenizer))
            self.corpora[-1].name = str(path)
        if not ready:
            self.corpora[0].bpe_files = [path for one in self.corpora for path in one.train]

    @property
    def identity(self) -> Identity:
        """The fingerprints of the text and its tokenizer, which a resumed run must repeat."""
        if len(self.corpora) == 1:
            return self.corpora[0].source
        return {"source": [one.source for one in self.corpora], "weights": list(self.weights)}

    @property
    def files(self) -> list[Path]:
        """The files that are yet to be tokenised."""
        return [p for one in self.corpora if not one.ready for p in (*one.train, *one.valid)]

    def folders(self, home: Path) -> list[Path]:
        """Returns the folder of each store. Those that are not ready go in `home`."""
        if len(self.corpora) == 1:
            return [self.corpora[0].ready or home]
        return [one.ready or home / f"source-{n}" for n, one in enumerate(self.corpora, 1)]

    def mixture(self, home: Path) -> Mixture:
        """Tokenises what has no store, all with one tokenizer, and returns the mixture."""
        (first, *others), folders = self.corpora, self.folders(home)
        stores = [first.store(folders[0])]
        for corpus, folder in zip(others, folders[1:], strict=True):
            corpus.tokenizer = corpus.tokenizer or stores[0].tokenizer
            stores.append(corpus.store(folder))
        stores = kept_apart(stores, self.names) if others else stores
        names = [store.name for store in stores]  # a study gives its runs the stores, not the paths
        are_named = all(names) and len(set(names)) == len(names)
        return Mixture(stores, names if are_named else self.names, self.weights)

    def entries(self, home: Path, mixture: Mixture) -> dict[str, Any]:
        """Returns the entries of run.json by which `eval` finds the held-out text."""
        run = home.parent.resolve()
        stores = [
            os.path.relpath(folder, run) if _moves_with(folder, run) else str(folder)
            for folder in map(Path.resolve, self.folders(home))
        ]
        if len(stores) == 1:
            return {"store": stores[0]}
        return {"stores": stores, "sources": list(mixture.names)}

    def as_prepared(self, home: Path) -> dict[str, Any]:
        """Returns the keywords that name the same text, once `mixture` has tokenised it."""
        return dict.fromkeys(field_types(TextOptions)) | {"data": self.folders(home), "valid": ()}
