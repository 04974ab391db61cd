"""The model with a run's best held-out score, which is the one that the run's folder holds.

It is kept in checkpoints/best at the validation that finds it, and copied to the folder itself
once a checkpoint stands behind it. There it is whole, even if checkpoints leave out frozen weights.
"""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from loopfold.config.records import convert
from loopfold.files import read_record, write_record
from loopfold.folders import staged, undo_unfinished
from loopfold.models.folder import read_safetensors, write_files, write_model, write_weights
from loopfold.models.stored import CONFIG, WEIGHTS, side_files
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import assign, whole
from loopfold.training.objective import Objective
from loopfold.training.run_folder import RunFolder, require_seen

SCORES = "scores.json"
OTHERS = "objective.safetensors"  # what the objective trains beside its model, such as a generator

Scores = dict[str, Any]  # of a validation, with its step
Level = dict[str, int] | None


class BestModel:
    """Stores and restores a run's best model. Every rank must make the same calls."""

    def __init__(self, run: RunFolder, objective: Objective) -> None:
        self.run, self.objective = run, objective
        self.is_published = False

    def keep(self, scores: Scores, level: Level) -> None:
        """Stores the objective's present weights as the best."""
        model = self.objective.model
        weights, others = _gathered(self.objective.checkpointed(model)), _gathered(self._others())

        def write() -> None:
            with staged(self.run.best) as scratch:
                write_files(model, weights, scratch)
                write_record(scratch / SCORES, {"scores": scores, "level": level})
                if others:
                    write_weights(others, scratch / OTHERS)

        world().on_rank_zero(write)
        self.is_published = False

    def publish(self, scores: Scores) -> None:
        """Makes the best model the folder's own. Without `scores`, that is the present one."""
        model, run = self.objective.model, self.run
        if not self.objective.publishes_best:
            return
        if not scores:
            weights = _gathered(model.state_dict())
            world().on_rank_zero(lambda: write_model(model, weights, run.path))
        elif not self.is_published:
            world().on_rank_zero(self._publish_best)
            self.is_published = True

    def _publish_best(self) -> None:
        model, run = self.objective.model, self.run
        if self.objective.stores_frozen:
            _copy_model(run.best, run.path)
        else:
            write_model(model, model.state_dict() | read_safetensors(run.best / WEIGHTS), run.path)

    def resume(self, scores: Scores, level: Level) -> tuple[Scores, Level]:
        """Returns the scores and level of the stored model. The arguments are a checkpoint's.

        The model is the newer of the two if the run was killed between them.
        """
        run = self.run

        def stored() -> tuple[Scores, Level]:
            undo_unfinished(run.best)
            if _has_model(run.best) and (run.best / SCORES).exists():
                record = read_record(run.best / SCORES)
                damaged = f"{run.best / SCORES} is damaged: each entry"
                return convert(
                    tuple[dict, ...], [record.get("scores"), record.get("level")], damaged
                )
            if not _has_model(run.best) and level is not None and _has_model(run.path):
                _copy_model(run.path, run.best)  # with a level on record, it is the best
            return (scores, level) if _has_model(run.best) else ({}, None)

        return world().on_rank_zero(stored)

    def restore(self) -> None:
        """Gives the objective the weights of the best model."""
        run, others = self.run, self._others()
        weights = (run.path if self.objective.publishes_best else run.best) / WEIGHTS
        require_seen(weights)
        _fill(self.objective.model.state_dict(), weights)
        if others and (run.best / OTHERS).exists():
            _fill(others, run.best / OTHERS)

    def _others(self) -> dict[str, Tensor]:
        """Returns what the objective trains beside its model. A frozen teacher is left out."""
        objective = self.objective
        own = {id(one) for one in objective.model.state_dict(keep_vars=True).values()}
        own |= {id(weight) for weight in objective.parameters() if not weight.requires_grad}
        return {
            name: value.detach()
            for name, value in objective.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and id(value) not in own
        }


def _gathered(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns whole tensors on rank 0, and nothing on the others. They are gathered one by one."""
    kept = {}
    for name, tensor in tensors.items():
        gathered = whole(tensor)
        if world().is_rank_zero:
            kept[name] = gathered.cpu()
    return kept


def _fill(tensors: dict[str, Tensor], path: Path) -> None:
    for name, values in read_safetensors(path).items():
        assign(tensors[name], values)


def _has_model(folder: Path) -> bool:
    return all((folder / name).is_file() for name in (CONFIG, WEIGHTS))


def _copy_model(source: Path, target: Path) -> None:
    with staged(target) as scratch:
        for path in (source / name for name in (CONFIG, WEIGHTS, *side_files(source))):
            if path.is_dir():
                shutil.copytree(path, scratch / path.name)
            elif path.exists():
                shutil.copyfile(path, scratch / path.name)
