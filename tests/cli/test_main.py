import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import loopfold
from docs import reference
from loopfold.cli.flags import parse
from loopfold.cli.main import COMMANDS, main
from loopfold.config.options import flag_fields
from loopfold.data.text.store import open_store
from loopfold.language.options import Generate
from tests.support import python, run_job

POSITIONAL = {"model", "file", "new", "layouts", "folder"}


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


def test_the_main_job(command, book):
    status, out, err = command(f"train lm --data {book} --layout 1-2x4e/2-1 --steps 2 --out run")
    assert status == 0 and "bits per byte" in out and "native" in err
    status, out, _ = command(f"eval run --data {book} --loops 2 --json")
    assert status == 0 and json.loads(out)["bits_per_byte"] > 0
    status, out, _ = command("generate run --prompt The --prompt Zoë --max-new-tokens 3 --top-k 5")
    assert status == 0 and out.startswith("The") and "\n---\n\nZoë" in out


def test_plan_draws_the_layout_and_gives_what_python_gives(command):
    out = command("plan 1-2x4e/2-1")[1]
    assert "pool by 2" in out and "2 expert blocks × 4 loops" in out and "+ skip" in out
    as_json = json.loads(command("plan 2x3 --width 64 --loops 5 --json")[1])
    assert as_json == loopfold.plan("2x3", width=64, loops=5) and as_json["block_visits"] == 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_the_config_file(encoding, command):
    Path("c.toml").write_bytes('layout = "3"\r\nwidth = 64\r\nvocab-size = 99'.encode(encoding))
    from_file = json.loads(command("plan --config c.toml --json")[1])
    assert from_file == loopfold.plan("3", width=64, vocab_size=99)
    overridden = json.loads(command("plan 5 --config=c.toml --width 32 --json")[1])
    assert overridden == loopfold.plan("5", width=32, vocab_size=99)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evl run", "unknown command"),
        ("train", "train lm"),
        ("plan", "LAYOUT"),
        ("plan 2y", "not a stage"),
        ("train lm --data bad.toml --out run --layout 2-2/2", "must end at stride 1"),
        ("plan 4 --widht 3", "--widht; did you mean --width"),
        ("plan 4 --width x", "--width: 'x' is not a whole number"),
        ("plan 4 --width auto", "width must be a whole number"),
        ("plan 4 --norm batch", "--norm"),
        ("plan 4 5", "unknown option 5"),
        ("compare 1 2 --out o --objective ml", "unknown objective"),
        ("plan 4 --experts 8", "needs a stage with e"),
        ("plan moeut-44m --width 8", "has width 412"),
        ("plan 4 --config none.toml", "none.toml"),
        ("plan 4 --config bad.toml", "bad.toml: unknown option 'widht'; did you mean width"),
        ("train lm --out run", "--data"),
        ("train lm --data none.txt --out run", "none.txt does not exist"),
        ("train lm --data empty.txt --out run", "empty.txt is empty"),
        ("train lm --data bad.toml --out run", "too few"),
        ("train lm --data bad.toml --out empty.txt", "is a file"),
        ("train lm --data bad.toml --out run --steps 1 --minutes 1", "not both"),
        ("train lm --data bad.toml --out run --minutes nan", "minutes must be"),
        ("train lm --data bad.toml --out run --device abacus", "abacus"),
        ("train lm --data bad.toml --out run --tokenizer none.json", "none.json does not exist"),
        ("eval " + "x" * 300, "too long"),
        ("eval ~nobody-at-all", "is not a folder"),
        ("eval none", "none is not a folder"),
        ("generate . --prompt=", "prompt is empty"),
        ("generate . --prompt a --temperature -1", "temperature must be at least 0"),
        ("generate . --prompt a --stop=", "stop string is empty"),
        ("eval . --limit 3", "--limit is for --tasks"),
        ("eval . --sweep --loops 2", "takes no"),
        ("train lm --init . --data bad.toml --out run --width 8", "leave out --width"),
        ("import moeut bad.toml --depth 2 --ff-active 1 --attention-active 1 --out o", "damaged"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(line, message, command):
    Path("empty.txt").touch()
    Path("bad.toml").write_text("widht = 3")
    status, out, err = command(line)
    last = err.splitlines()[-1]
    assert (status, out) == (2, "") and len(err.splitlines()) <= 2
    assert last.startswith("loopfold: ") and message in last


@pytest.mark.parametrize("arguments", ["--help", "train lm --help", "plan moeut-1040m"])
def test_help_and_plans_load_nothing_heavy(arguments):
    done = python("-X", "importtime", "-m", "loopfold", *arguments.split(), check=True)
    assert done.stdout and not re.search(
        r"\| +(torch|numpy|pyarrow|tokenizers)$", done.stderr, re.M
    )


def test_the_reference_page_lists_every_public_name_and_flag():
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text("utf-8")
    options = {
        field.name for command in COMMANDS.values() for field in flag_fields(command.options)
    }
    flags = [f"--{name.replace('_', '-')}" for name in options - POSITIONAL]
    names = {*loopfold.__all__} - {name.replace(" ", "_") for name in COMMANDS}
    assert [name for name in [*names, *flags, *COMMANDS] if name not in page] == []
    assert all(getattr(loopfold, name) for name in loopfold.__all__)


def test_the_reference_page_is_up_to_date():
    assert reference.page() == reference.PAGE.read_text("utf-8"), "run make reference"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --prompt a --prompt=-x --stop ---", {"prompt": ["a", "-x"], "stop": ["---"]}),
        ("--top_k 3 m --prompt a_b", {"top_k": 3, "prompt": ["a_b"], "model": "m"}),
        ("m --prompt auto --loops auto", {"prompt": ["auto"], "loops": "auto"}),
        ("m --prompt a --loops 2 3 --no-stream", {"loops": [2, 3], "stream": False}),
        ("m --prompt a --threshold -1e-3", {"threshold": -0.001}),
    ],
)
def test_flags_are_read_as_they_are_typed(line, expected):
    keywords, _ = parse(Generate, "generate", line.split())
    assert expected.items() <= keywords.items()


def test_help_shows_each_commands_own_default(capsys):
    for line, default in (("train mlm", "0.1"), ("train table", "0.02"), ("shrink", "0.01")):
        with pytest.raises(SystemExit):
            main([*line.split(), "--help"])
        shown = " ".join(capsys.readouterr().out.split())
        assert f"--weight-decay X The decoupled weight decay. Default: {default}. --" in shown


def test_every_reader_takes_an_encoding(command, classifier):
    Path("t.txt").write_bytes(("Привет, дорогой мир. " * 200).encode("cp1251"))
    rows = [f"{'Москва' if n % 2 else 'Пермь'} город,{n % 2}\n" for n in range(20)]
    Path("t.csv").write_bytes("".join(["text,y\n", *rows]).encode("cp1251"))
    assert "--encoding" in command("prepare --data t.txt --out tokens")[2]
    assert command("prepare --data t.txt --out tokens --tokenizer bytes --encoding cp1251")[0] == 0
    assert "Привет".encode() in bytes(open_store(Path("tokens")).train.tokens[:40].tolist()[1:])
    other = command("prepare --data t.txt --out tokens --tokenizer bytes --encoding koi8-r")
    assert other[0] == 2 and "another encoding" in other[2]
    assert "Москва город" in command(f"predict {classifier} t.csv --encoding cp1251")[1]
    assert "москва" in command("table t.csv --target y --permutations 1 --encoding cp1251")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_on_standard_output_gets_one_line():
    with Path("/dev/full").open("w") as full:
        line = [sys.executable, "-m", "loopfold", "plan", "2x2"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "disk space" in done.stderr


def test_only_the_command_changes_the_allocator(command, classifier, jobs, tmp_path):
    with mock.patch("loopfold.launch.ctypes") as c, mock.patch("platform.libc_ver") as libc:
        libc.return_value = "glibc", ""
        loopfold.predict(classifier, jobs["finetune"]["data"])
        run_job(**jobs["shrink"], out=tmp_path / "small")
        assert not c.CDLL.called
        command("plan 2x2")
        assert c.CDLL.called
