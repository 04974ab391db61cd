"""What transformers' `AutoTokenizer` makes of a folder.

Importing transformers beside torch takes seconds, and 100 MB for good. So unless it is imported
already, this file runs as a script in a process of its own, which is kept from importing torch.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ASKED = "model_max_length", "model_input_names", "truncation_side", "bos_token", "eos_token"


def ask_transformers(folder: Path) -> dict[str, Any]:
    """Returns the tokenizer's `json` and its `settings`, or else an `error`."""
    if "transformers" in sys.modules or not sys.executable or hasattr(sys, "frozen"):
        return _answer(folder)
    paths = {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)}
    command = [sys.executable, "-P", __file__, os.fspath(folder)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | paths
    )
    return _answer(folder) if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _answer(folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        settings = {name: getattr(theirs, name) for name in ASKED}
        return {"json": theirs.backend_tokenizer.to_str(), "settings": settings}
    except Exception as error:  # transformers raises many kinds
        return {"error": str(error).strip().partition("\n")[0]}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    answer = _answer(Path(sys.argv[1]))
    print(json.dumps(answer))
    sys.exit("error" in answer)  # perhaps for want of torch, so the caller tries too
