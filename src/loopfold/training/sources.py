"""From --data and --weights to a mixture of token stores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from loopfold.config.overrides import DEFAULT_VOCABULARY
from loopfold.config.records import field_types
from loopfold.data.text.mixture import Mixture, kept_apart
from loopfold.data.text.store import is_store, open_store
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import require
from loopfold.training.corpus import Corpus, require_tokenizer
from loopfold.training.options import CorpusOptions, TextOptions


class Sources:
    """Each path in --data is a source, given weights or a prepared folder. Else all are one."""

    def __init__(
        self,
        options: Any,
        default_vocabulary: int = DEFAULT_VOCABULARY,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`options` has the fields of `CorpusOptions`, and `weights`."""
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
    def source(self) -> dict[str, Any]:
        """What must be the same for a run to resume."""
        if len(self.corpora) == 1:
            return self.corpora[0].source
        return {"source": [one.source for one in self.corpora], "weights": list(self.weights)}

    @property
    def files(self) -> list[Path]:
        """Those that are yet to be tokenised."""
        return [p for one in self.corpora if not one.ready for p in (*one.train, *one.valid)]

    def folders(self, home: Path) -> list[Path]:
        """Of the stores. Those that are not ready go in `home`."""
        if len(self.corpora) == 1:
            return [self.corpora[0].ready or home]
        return [one.ready or home / f"source-{n}" for n, one in enumerate(self.corpora, 1)]

    def mixture(self, home: Path) -> Mixture:
        """Tokenises what has no store yet, all with the tokenizer of the first."""
        (first, *others), folders = self.corpora, self.folders(home)
        stores = [first.store(folders[0])]
        for corpus, folder in zip(others, folders[1:], strict=True):
            corpus.tokenizer = corpus.tokenizer or stores[0].tokenizer
            stores.append(corpus.store(folder))
        stores = kept_apart(stores, self.names) if others else stores
        names = [store.name for store in stores]  # a study gives its runs the stores, not the paths
        are_named = all(names) and len(set(names)) == len(names)
        return Mixture(stores, names if are_named else self.names, self.weights)

    def as_prepared(self, home: Path) -> dict[str, Any]:
        """The keywords that name the same text, once `mixture` has tokenised it."""
        return dict.fromkeys(field_types(TextOptions)) | {"data": self.folders(home), "valid": ()}
