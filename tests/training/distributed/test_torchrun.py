"""Two gloo processes on the loopback interface, against one."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loopfold
from tests.support import TINY, flags, python
from tests.training.distributed.rank import run

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the interface is named as on Linux"),
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
# Its experts, and some of its matrices, do not divide by two.
MIXED = TINY | {"layout": "1e-1x3e/2-2", "experts": 5, "min_loops": 2, "vocab_size": 301}
RESUMED = MIXED | {"job": "train_lm", "steps": 6, "save_every": 2}
CARRIED = {"job": "train_reasoning", "task": "prefix-sums", "max_length": 5, "device": "cpu"}
CARRIED |= {"width": 16, "batch_size": 4, "steps": 6, "save_every": 3}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def together(folder, jobs):
    """What rank 0 saw of each job."""
    plan = folder / "plan"
    plan.write_bytes(pickle.dumps(jobs))
    shared = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_PORT": free_port()}
    command = [sys.executable, "-m", "tests.training.distributed.rank", plan]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank}, cwd=Path(__file__).parents[3])
        for rank in "01"
    ]
    try:
        for rank_process in ranks:
            rank_process.wait(240)
    finally:
        for rank_process in ranks:
            rank_process.kill()
    return torch.load(plan.with_suffix(".0"))


def distance(one, other):
    """Relative to each tensor's size, with a floor for those whose terms nearly cancel."""
    floor = max(tensor.abs().max() for tensor in other) / 10
    pairs = zip(one, other, strict=True)
    return max(float((a - b).abs().max() / b.abs().max().clamp_min(floor)) for a, b in pairs)


def weights(folder):
    return list(loopfold.load(folder).state_dict().values())


def test_every_objective_gets_one_processs_gradients(tmp_path, book, jobs):
    lm = MIXED | {"job": "train_lm", "data": book}
    cases = jobs | {
        "lm": lm | {"recompute": True, "micro_batch": 1},
        "windowed": lm | {"window": 1, "optimizer": "adamw"},
    }
    cases = {name: case | {"steps": 2} for name, case in cases.items()}
    spread = {
        (name, shard): case | {"shard": shard, "out": tmp_path / f"{name}-{shard}"}
        for name, case in cases.items()
        for shard in (False, True)
    }
    seen = together(tmp_path, spread)
    for name, case in cases.items():
        alone, copied, sharded = (
            run(**case, out=tmp_path / name),
            seen[name, False],
            seen[name, True],
        )
        assert not any("error" in one for one in (alone, copied, sharded)), name
        assert distance(sharded["gradients"], copied["gradients"]) < 1e-5, name
        assert distance(copied["gradients"], alone["gradients"]) < 1e-5, name
    assert seen["lm", True]["held"] < 0.65 * seen["lm", False]["held"]


def test_traffic_resumes_refusals_and_a_death_in_a_step(tmp_path, book):
    job = RESUMED | {"data": book}
    run(**job | {"steps": 2}, out=tmp_path / "from one")
    (tmp_path / "short.txt").write_text(book.read_text("utf-8")[:900], "utf-8")
    looped = job | {"steps": 1, "shard": True, "min_loops": None}
    jobs = {
        "whole": job | {"shard": True},
        "copied": job,
        "from one": job | {"shard": True},
        "2 loops": looped | {"layout": "2x2e"},
        "8 loops": looped | {"layout": "2x8e", "micro_batch": 1},
        "uneven": job | {"batch_size": 5},
        "short": job | {"data": tmp_path / "short.txt", "batch_size": 64},
        "stopped": job | {"dies": ("signal", 3)},
        "carried": CARRIED,
        "carried, stopped": CARRIED | {"dies": ("signal", 3)},
        "cut": job | {"shard": True, "dies": ("step", 4)},
    }
    seen = together(tmp_path, {name: one | {"out": tmp_path / name} for name, one in jobs.items()})
    assert seen["2 loops"]["collectives"] == seen["8 loops"]["collectives"] == 4  # two units
    assert "--batch-size 4 or 6" in seen["uneven"]["error"]
    assert "give more data" in seen["short"]["error"]
    assert "The same command resumes" in seen["cut"]["error"]
    assert seen["stopped"]["error"].startswith("Stopped and saved at step 3")
    assert seen["from one"]["result"]["steps"] == 6

    shutil.copytree(tmp_path / "cut", tmp_path / "to one")
    loss = run(**job, out=tmp_path / "to one")["result"]["bits_per_byte"]
    for name in ("whole", "copied"):
        assert seen[name]["result"]["bits_per_byte"] == pytest.approx(loss, rel=2e-3)

    again = {
        "cut": jobs["whole"] | {"out": tmp_path / "cut"},
        "carried": CARRIED | {"out": tmp_path / "carried, stopped"},
        "saving": job | {"out": tmp_path / "saving", "dies": ("save", 2)},
    }
    assert "has ended" in together(tmp_path, again)["saving"]["error"]
    assert distance(weights(tmp_path / "cut"), weights(tmp_path / "whole")) == 0
    assert distance(weights(tmp_path / "carried, stopped"), weights(tmp_path / "carried")) == 0
    names = {path.name for path in (tmp_path / "saving/checkpoints").iterdir()}
    assert names == {"best", "step-000000002", ".step-000000004.partial"}
    assert run(**job, out=tmp_path / "saving")["result"]["steps"] == 6

    next((tmp_path / "whole/checkpoints/step-000000006").glob("*.distcp")).write_bytes(b"x")
    assert run(**job | {"steps": 7}, out=tmp_path / "whole")["result"]["steps"] == 7
    assert (tmp_path / "whole/checkpoints/step-000000006.damaged").is_dir()


def test_under_torchrun_one_process_speaks_and_all_stop_by_the_clock(tmp_path, book):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = flags(data=book, out=tmp_path / "run", minutes=0.01, **TINY)
    command = ["-m", "torch.distributed.run", *launch, "-m", "loopfold", "train", "lm", *options]
    done = python(*command, env=os.environ | LOOPBACK, check=True)
    assert done.stdout.count("bits per byte") == done.stderr.count("2 processes with DDP") == 1
    assert loopfold.evaluate(tmp_path / "run")["bits_per_byte"] < 8
