"""One study: several layouts, tuned and trained on equal terms at one budget."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from loopfold.cli.compare import ranking
from loopfold.cli.compare.entries import (
    UNITS,
    Entry,
    Goal,
    entries_of,
    experts_of,
    matched,
    size_of,
)
from loopfold.cli.compare.workers import TRAINERS, RunRequest, run_all
from loopfold.cli.options import OBJECTIVES, STUDY_STEPS, Compare
from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.recipe import Budget
from loopfold.config.records import to_plain
from loopfold.data.sources import find_files, fingerprint
from loopfold.data.text.documents import read_pieces
from loopfold.data.text.store import Mixture, copied_share
from loopfold.data.text.tokenising import is_token_file
from loopfold.encoders.options import TrainElectra
from loopfold.encoders.pretrain import pretraining_setup
from loopfold.errors import require
from loopfold.files import read_record, write_record
from loopfold.icl.openml import find_tables
from loopfold.icl.options import TrainICL
from loopfold.icl.train import icl_setup
from loopfold.language.convert import Conversion
from loopfold.language.options import TrainLM
from loopfold.language.train import lm_setup
from loopfold.models.migrate import migrate_study_entry
from loopfold.progress import clock
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.race import choose, flags_of
from loopfold.reasoning.setup import Material, ReasonerSetup
from loopfold.report.text import format_number, summary
from loopfold.tabular.options import TrainTable
from loopfold.tabular.train import table_setup
from loopfold.training.corpus import Sources
from loopfold.training.options import RunOptions, TextRunOptions
from loopfold.training.reporting import write_study_report
from loopfold.training.run_folder import REPORT, STUDY, locked, require_no_model, require_unchanged
from loopfold.training.setup import Setup, Stored, command_line, hardware_for

log = logging.getLogger(__name__)

MAX_COPIED_SHARE = 0.01  # of --test; any large corpus repeats a few short documents


MORE_TRIALS = 5  # beyond --tune, while the best rate is the lowest or the highest tried


class Study:
    """The runs of one budget, which share their data, and are ranked by their mean score."""

    def __init__(self, options: Compare, home: Path | None = None) -> None:
        """Refuses what it can before anything is written. Tokens go to `home`, if that is given."""
        self.home = home or options.out
        self.options, self.metric = options, TRAINERS[options.objective][1]
        self.budget = options.budget(
            None if options.matched == "time" else Budget(steps=STUDY_STEPS)
        )
        usual = OBJECTIVES[options.objective].usual_precision
        hardware = hardware_for(
            replace(options, precision=usual) if options.precision == "auto" else options
        )
        require(
            options.workers == 1 or hardware.device.type == "cpu" or not self.budget.minutes,
            f"workers would take time from each other on {hardware.device}; give --steps, or one",
        )
        self.threads = max(1, torch.get_num_threads() // options.workers)
        self.entries = entries_of(options)
        runs = len(self.entries) * options.seeds
        require(
            options.workers <= torch.get_num_threads()
            or not self.budget.minutes
            or runs == options.workers,
            f"with more workers than threads, the last runs would have more of the machine; give "
            f"--workers {runs}, or at most {torch.get_num_threads()}",
        )
        self.mixture: Mixture | None = None
        self.problems: Material | None = None  # of a reasoner
        self.first_rates: dict[str, float] = {}  # by layout: where its tuning starts
        self.record: dict[str, Any] = {"entries": {}}
        self.setups: dict[str, Setup] = {}
        configs = (entry.keywords["config"] for entry in self.entries if "config" in entry.keywords)
        self.given: ModelConfig | None = next(configs, None)  # layouts take its sizes
        if self.given:
            self.entries = [
                entry
                if entry.has_own_width or "context" in entry.keywords
                else entry.given(context=self.given.context)
                for entry in self.entries
            ]
        for entry in self.entries:
            with entry.named():
                self._setup(entry)
        self.sources = self._sources()
        self.test = self._test_files()
        data = (
            self.sources.identity
            if self.sources
            else {"data": fingerprint(find_tables(options.data))}
        )
        self.identity = data | {
            "test": fingerprint(self.test) if self.test else None,
            **{name: getattr(options, name) for name in ("objective", "tune", "tune_share")},
            "match": options.matched,
            **to_plain(self.budget),
            "device": hardware.device.type,
            "precision": str(hardware.dtype).removeprefix("torch."),
            "workers": options.workers if self.budget.minutes else None,  # these set the speed
            "threads": self.threads if self.budget.minutes else None,
        }
        self.record = self._read()

    def run(self) -> Result:
        """Tunes and trains whatever is missing, and returns the ranking."""
        options = self.options
        with locked(options.out):
            self.record = self._read()  # again, now that no one else can change it
            if self.sources:
                self._tokenise(self.sources)
            if self.problems:
                self._choose_switches(self.problems)
            self._size()
            self._register()
            self._announce()
            while due := list(filter(self._needs_trial, self._tuned())):
                self._run_all([self._trial(entry, self._next_rate(entry)) for entry in due])
            # Seed by seed, so that a machine whose speed drifts treats all layouts alike.
            self._run_all([self._final(e, seed) for seed in self._seeds() for e in self.entries])
            self._write()
            write_study_report(options.out, self.record)
        result = {"out": str(options.out), "report": str(options.out / REPORT)}
        result |= self.record["result"]
        return result | {"summary": summary(result)}

    def _sources(self) -> Sources | None:
        """Returns the text that all runs share, if the objective trains on text."""
        first = self._train_options(self.entries[0])
        if not isinstance(first, TextRunOptions):
            return None
        if isinstance(first, TrainLM) and first.init:
            return Sources(replace(first, out=self.home), Conversion(first).tokenizer)
        return Sources(replace(first, out=self.home, layout=None, preset=None, config=self.given))

    def _test_files(self) -> list[Path]:
        files = find_files(self.options.test, skip=[self.home])
        seen = {path.resolve() for path in (self.sources.files if self.sources else ())}
        for path in files:
            require(
                path.resolve() not in seen,
                f"{path} is in --test, so keep it out of --data and --valid",
            )
        # A bad file is refused now, and not after a run.
        texts = [path for path in files if not is_token_file(path, self.options.field)]
        deque(read_pieces(texts, self.options.field, self.options.encoding), maxlen=0)
        return files

    def _read(self) -> dict[str, Any]:
        path = self.options.out / STUDY
        if not path.exists():
            require_no_model(self.options.out)
            return {"settings": self.identity, "entries": {}, "outcomes": {}}
        record = read_record(path)
        require(
            all(isinstance(record.get(name), dict) for name in ("settings", "entries", "outcomes")),
            f"{path} is damaged; restore it, or use another --out",
        )
        require_unchanged(record["settings"], self.identity, f"{self.options.out} holds a study")
        return record

    def _tokenise(self, sources: Sources) -> None:
        self.mixture = sources.mixture(self.home / "tokens")
        if self.test and not self.record["outcomes"]:
            share = copied_share(self.mixture, self.test, self.options.field, self.options.encoding)
            require(
                share <= MAX_COPIED_SHARE,
                f"{share:.0%} of --test is documents that --data or --valid has too; remove those",
            )
        prepared = sources.as_prepared(self.home / "tokens")
        self.entries = [entry.given(**prepared) for entry in self.entries]

    def _train_options(self, entry: Entry) -> RunOptions:
        keywords = entry.keywords | to_plain(self.budget)
        return OBJECTIVES[self.options.objective](out=self.options.out, **keywords)

    def _setup(self, entry: Entry) -> Setup:
        """Returns what `train` would build for an entry, and refuses what `train` would."""
        identity = self.record["entries"].get(entry.name, {})
        stored, sizing = Stored.of(identity, self.options.out), (self.mixture, self.threads)
        match options := self._train_options(entry):
            case TrainLM():
                conversion = None if options.init is None else Conversion(options, identity)
                return lm_setup(options, stored, conversion, *sizing)
            case TrainElectra():
                return pretraining_setup(options, stored, *sizing)
            case TrainICL():
                return icl_setup(options, identity).setup
            case TrainReasoning():
                self.problems = self.problems or Material(options)
                return ReasonerSetup.of(options, self.problems, stored).setup
        assert isinstance(options, TrainTable)
        return table_setup(options)

    def _choose_switches(self, problems: Material) -> None:
        """Runs a reasoner's race once, with the first layout, so that no run has one of its own."""
        options = self._train_options(self.entries[0])
        assert isinstance(options, TrainReasoning)
        identity: dict[str, Any] = next(iter(self.record["entries"].values()), {})
        stored = Stored.of(identity, self.options.out).config
        chosen = choose(options, problems, stored, self.budget).flags
        for number, entry in enumerate(self.entries):
            with entry.named():
                entry = replace(entry, keywords=chosen | entry.keywords)
                self.entries[number] = entry.given(**flags_of(self._config(entry)))

    def _size(self) -> None:
        """Gives all layouts the first one's width, and then any size that is to be matched."""
        options, first = self.options, self.entries[0]
        width = (
            options.width or self.record.get("width") or (self.given or self._config(first)).width
        )
        self.record["width"] = width
        self.entries = [
            entry if entry.has_own_width or "width" in entry.keywords else entry.given(width=width)
            for entry in self.entries
        ]
        if options.matched in UNITS:
            goal = Goal(
                options.matched,
                size_of(self._config(self.entries[0]), options.matched),
                options.tolerance,
            )
            for number, entry in enumerate(self.entries):
                with entry.named():
                    self.entries[number] = matched(entry, self._config, goal)

    def _config(self, entry: Entry) -> ModelConfig:
        return self._setup(entry).config

    def _register(self) -> None:
        """Records each layout. Layouts and seeds may be added to a study, but none may change."""
        for entry in self.entries:
            with entry.named():
                setup = self.setups[entry.name] = self._setup(entry)
                setup.require_memory()
            stored = migrate_study_entry(self.record["entries"].get(entry.name, {}), setup.identity)
            require_unchanged(stored, setup.identity, f"{self.options.out} holds {entry.name}")
            self.record["entries"][entry.name] = setup.identity
        self._write()

    def _announce(self) -> None:
        options, tuned = self.options, len(self._tuned())
        runs, trials = len(self.entries) * options.seeds, tuned * options.tune
        work = f"{runs} runs and {trials} trials" if trials else f"{runs} runs"
        if self.budget.minutes:
            tuning = math.ceil(tuned / options.workers) * options.tune * options.tune_share
            turns = math.ceil(runs / options.workers) + tuning
            work += f", which train for {clock(60 * self.budget.minutes * turns)} in all"
        log.info("The study has %s.", work)

    def _seeds(self) -> range:
        return range(self.options.seed, self.options.seed + self.options.seeds)

    def _tuned(self) -> list[Entry]:
        return [entry for entry in self.entries if "learning_rate" not in entry.own]

    def _trials(self, entry: Entry) -> ranking.Trials:
        start = f"tuning/{entry.folder}/rate-"
        return {
            float(folder.removeprefix(start)): outcome["score"]
            for folder, outcome in self.record["outcomes"].items()
            if folder.startswith(start)
        }

    def _needs_trial(self, entry: Entry) -> bool:
        """Returns whether to try another rate. Once a layout's runs have begun, its rate stands."""
        trials, tune = self._trials(entry), self.options.tune
        if not tune or (self.options.out / "runs" / entry.folder).exists():
            return False
        return len(trials) < tune + (0 if ranking.is_bracketed(trials) else MORE_TRIALS)

    def _next_rate(self, entry: Entry) -> float:
        first = self.first_rates.get(entry.name, self.setups[entry.name].recipe.learning_rate)
        return ranking.next_rate(self._trials(entry), first)

    def _rate(self, entry: Entry) -> float:
        trials = self._trials(entry)
        return ranking.best_rate(trials) if trials else self.setups[entry.name].recipe.learning_rate

    def _trial(self, entry: Entry, rate: float) -> RunRequest:
        steps, minutes, share = self.budget.steps, self.budget.minutes, self.options.tune_share
        budget = Budget(
            steps=steps and math.ceil(steps * share), minutes=minutes and minutes * share
        )
        return self._request(f"tuning/{entry.folder}/rate-{rate}", entry, rate, 0, budget)

    def _final(self, entry: Entry, seed: int) -> RunRequest:
        folder, options = f"runs/{entry.folder}/seed-{seed}", self.options
        request = self._request(folder, entry, self._rate(entry), seed, self.budget)
        test = {name: getattr(options, name) for name in ("field", "encoding", "device")}
        return request._replace(test=test | {"data": self.test, "quiet": True} if self.test else {})

    def _request(
        self, folder: str, entry: Entry, rate: float, seed: int, budget: Budget
    ) -> RunRequest:
        own: dict[str, Any] = {"learning_rate": rate, "seed": seed, "quiet": self.options.quiet}
        setup = self.setups[entry.name]
        own["batch_size"] = setup.recipe.batch_size  # a trial's budget would get other defaults
        if self.sources:
            own["context"] = setup.length or setup.config.context
        return RunRequest(
            folder, self.options.objective, entry.keywords | to_plain(budget) | own, {}
        )

    def _run_all(self, requests: Sequence[RunRequest]) -> None:
        options, outcomes = self.options, self.record["outcomes"]
        due = [request for request in requests if request.folder not in outcomes]
        for folder, outcome in run_all(due, options.out, options.workers, self.threads):
            outcomes[folder] = outcome
            self._write()
            score = f"{self.metric.replace('_', ' ')} {format_number(outcome['score'])}"
            log.info("%s: %s", folder, "diverged" if outcome["score"] is None else score)

    def _write(self) -> None:
        options, rows = self.options, [self._row(entry) for entry in self.entries]
        self.record["command"] = command_line(replace(options, width=self.record["width"]))
        self.record["result"] = {
            "objective": options.objective,
            "match": options.matched,
            "metric": self.metric,
            "unequal": self._unequal(),
            "tested": bool(self.test),
            "finished": all(len(row["scores"]) == options.seeds for row in rows),
            "ranking": ranking.ranked(rows),
        }
        write_record(options.out / STUDY, self.record)

    def _unequal(self) -> list[str]:
        """Returns the names of what differs among the runs, besides their models and rates."""
        terms = [
            {"batch_size": setup.recipe.batch_size, "optimizer": setup.recipe.optimizer}
            | {"context": setup.config.context, **setup.choices}
            for setup in self.setups.values()
        ]
        return sorted(name for name in terms[0] if len({own[name] for own in terms}) > 1)

    def _row(self, entry: Entry) -> dict[str, Any]:
        config = self.setups[entry.name].config
        runs = [self._final(entry, seed).folder for seed in self._seeds()]
        ended = [self.record["outcomes"][run] for run in runs if run in self.record["outcomes"]]
        whole = [outcome for outcome in ended if outcome["score"] is not None]
        return {
            "layout": entry.name,
            "width": config.width,
            "experts": next((part.experts for part in experts_of(config)), None),
            "parameters": cost(config).parameters,
            "macs_per_token": cost(config).macs_per_token,
            "learning_rate": self._rate(entry),
            "trials": [list(trial) for trial in self._trials(entry).items()],
            "bracketed": ranking.is_bracketed(self._trials(entry)),
            "runs": runs,
            "scores": [outcome["score"] for outcome in ended],
            "diverged": len(ended) - len(whole),
            "tokens": round(fmean(o["tokens"] for o in whole)) if whole else None,
            "seconds": fmean(o["seconds"] for o in whole) if whole else None,
        }
