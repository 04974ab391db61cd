"""`loopfold.load`"""

import os
from pathlib import Path
from typing import Any

from loopfold.config.records import convert
from loopfold.data.hub import download, is_hub_name
from loopfold.errors import require
from loopfold.files import read_json
from loopfold.interop import checkpoints
from loopfold.models.folder import CONFIG, read_model


def load(folder: str | os.PathLike[str]) -> Any:
    """Ours or transformers', from a folder or the hub: on the CPU, in float32 and in eval mode."""
    name = path = Path(convert(Path, folder, "folder"))
    from_hub = not path.exists() and is_hub_name(path.as_posix())
    if from_hub:
        path = download(name.as_posix(), checkpoints.SMALL_FILES, "a folder")
    require(path.is_dir(), f"{name} is not a folder; give the folder of a model or a run")
    given = read_json(path / CONFIG) if (path / CONFIG).is_file() else None
    foreign = isinstance(given, dict) and "model_type" in given and "format_version" not in given
    config = checkpoints.read_config(given, path, name) if given and foreign else None
    if from_hub:
        for file in checkpoints.WEIGHT_FILES:  # the second format only if the first is missing
            if not (files := checkpoints.weight_files(path)) or not all(map(Path.exists, files)):
                patterns = [file, f"{file}.index.json", file.replace(".", "-*-of-*.")]
                path = download(name.as_posix(), patterns, "a folder")
    return (
        checkpoints.read_model(given, config, path, name) if given and config else read_model(path)
    )
