import json
from pathlib import Path
from random import Random

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.reasoning import race
from loopfold.reasoning.augment import Augmentation
from loopfold.reasoning.files import as_written
from loopfold.reasoning.notation import Notation, Problem, infer_notation
from loopfold.reasoning.puzzles import maze, sudoku
from tests.support import write_csv

QUICK = {"steps": 2, "width": 16, "batch_size": 4}
GRIDS = Notation("characters", aligned=True, is_grid=True)


def rays(size, rng):
    """Light falls down each column until it meets a wall."""
    columns = ["".join(rng.choices(".#", [size, 1], k=size)) for _ in range(size + 1)]
    lit = [("o" * len(one.partition("#")[0]) + one.lstrip(".")) for one in columns]
    return tuple("\n".join(map("".join, zip(*grid, strict=True))) for grid in (columns, lit))


def mazes(count=40):
    return [maze(7, Random(n)) for n in range(count)]


def flat_sudoku(count=40):
    return [[grid.replace("\n", "") for grid in sudoku(6, Random(n), 4)] for n in range(count)]


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    out = tmp_path_factory.mktemp("solver") / "run"
    options = {"max_length": 6, "width": 16, "batch_size": 16, "learning_rate": 0.01}
    loopfold.train_reasoning(task=rays, steps=200, save_every=200, out=out, **options)
    return out


@pytest.fixture
def train(tmp_path):
    return lambda **options: loopfold.train_reasoning(out=tmp_path / "run", **QUICK | options)


def test_small_grids_teach_large_ones_which_take_more_passes(solver):
    result = loopfold.evaluate(solver, task=rays, lengths=[6, 20], problems=10, sweep=True)
    passes, swept = result["passes_by_length"], list(result["accuracy_by_passes"]["20"].values())
    assert result["longer_accuracy"] > 0.8 and passes["20"] > passes["6"]
    assert swept[0] == 0 and swept[-1] > 0.8 and Path(result["plot"]).exists()


def test_a_grid_is_solved_as_it_would_be_alone_and_pass_by_pass(solver):
    model, prompts = loopfold.load(solver), [rays(n, Random(n))[0] for n in (9, 4, 9, 12)]
    prompts[2] = "\n".join(["#" * 10] * 9)
    together = model.solve(prompts)
    assert together == [model.solve([prompt])[0] for prompt in prompts]
    assert together[2].passes < together[0].passes
    assert model.by_pass(prompts[3])[-1] == together[3].answer


def test_a_flat_grid_is_answered_on_one_line(solver):
    model, (prompt, answer) = loopfold.load(solver), rays(4, Random(0))
    assert model.solve([prompt])[0].answer == answer
    assert model.solve([prompt.replace("\n", "")], grid="4x5")[0].answer == answer.replace("\n", "")


def test_the_report_shows_answers_pass_by_pass(solver):
    probe = json.loads((solver / "probe.json").read_text())
    wrong = [sum(not cell[2] for row in one["answer"] for cell in row) for one in probe["frames"]]
    assert wrong[0] > wrong[-1] == 0 and probe["answers"] and probe["trained_length"] == 6


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("1 2 3", "3 2 1"), ("4 5", "5 4")], Notation("words", aligned=True)),
        ([("123", "321"), ("45", "54")], Notation("characters", aligned=True)),
        ([("1 2 3", "6"), ("4", "4")], Notation("words")),
        ([("#.\n..", "#o\noo")], GRIDS),
        ([("# \n S", "#o\noS")], GRIDS._replace(spaces=True)),
        ([("10 2\n3 4", "4 3\n2 10")], GRIDS._replace(unit="words")),
        ([([[1, 0], [0, 1]], [[0, 1], [1, 0]])], GRIDS._replace(unit="words", spaces=True)),
    ],
    ids=range(7),
)
def test_the_notation_is_inferred(pairs, expected):
    written = [as_written(*pair, "a row") for pair in pairs]
    assert infer_notation(written, None, (), None) == expected


def test_spaces_are_a_mazes_cells(train, tmp_path):
    rows = [[grid.replace(".", " ") for grid in pair] for pair in mazes()]
    train(data=write_csv(tmp_path / "t.csv", [("maze", "solved"), *rows]))
    model = loopfold.load(tmp_path / "run")
    assert (
        model.problems.symbols == tuple(" #GSo") and len(model.tokenizer.encode(rows[0][0])) == 49
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, a: (p[:-1], a[:-1]), "line 6: the grid is ragged, with 6 cells in its row 7"),
        (lambda p, a: (p, a[:-8]), "line 6: the answer has 6 rows of 7 cells, and its prompt 7x7"),
    ],
    ids=["ragged", "another shape"],
)
def test_a_bad_grid_names_its_row(change, message, train, tmp_path):
    rows = mazes()
    rows[5] = change(*rows[5])
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps({"prompt": p, "completion": a}) + "\n" for p, a in rows))
    with pytest.raises(LoopfoldError, match=message):
        train(data=path)
    assert not (tmp_path / "run").exists()


def test_one_spoilt_answer_among_flat_grids_is_named(train, tmp_path):
    rows = flat_sudoku()
    rows[3][1] = "#REF!"
    path = write_csv(tmp_path / "t.csv", [("puzzle", "solution"), *rows])
    with pytest.raises(LoopfoldError, match=r"line 5: the answer has 5 symbols.*--no-aligned"):
        train(data=path)
    assert train(data=path, aligned=False)["steps"] == 2


def test_answers_that_sometimes_grow_are_read_after_the_prompt(train, tmp_path, caplog):
    caplog.set_level("INFO")
    train(data=[(f"{n:b}", f"{n + 1:b}") for n in range(200)])
    assert not loopfold.load(tmp_path / "run").problems.aligned
    assert "the answer has 2 symbols, and its prompt 1." in caplog.text


def test_a_size_that_does_not_fit_the_grid_names_its_row(train, tmp_path):
    path = write_csv(tmp_path / "t.csv", [("puzzle", "solution"), *flat_sudoku()])
    with pytest.raises(LoopfoldError, match=r"line 2: the prompt has 16 cells, and a grid of 9x9"):
        train(data=path, grid="9x9")


def test_a_problem_too_large_for_the_memory_names_its_row(train, tmp_path):
    rows = [*([f"{n:b}"] * 2 for n in range(40)), ["1" * 200_000] * 2]
    path = write_csv(tmp_path / "t.csv", [("prompt", "completion"), *rows])
    with pytest.raises(LoopfoldError, match="line 42: with this problem of 200,000 symbols"):
        train(data=path, width=4096, layout="1x500")


def test_the_race_is_won_by_a_margin_and_a_resumed_run_keeps_its_choice(
    train, tmp_path, monkeypatch, caplog
):
    scores = iter([0.5, 0.52, 0.9])
    monkeypatch.setattr(race, "_accuracy", lambda entrant, budget: next(scores, 0.91))
    monkeypatch.setattr(race, "_budget_of_each", lambda budget, entrants: budget)
    caplog.set_level("INFO")
    train(data=flat_sudoku())
    assert "The run goes on with --grid 4x4 --lines." in caplog.text
    monkeypatch.setattr(race, "_accuracy", None)
    assert train(data=flat_sudoku(), steps=3)["steps"] == 3
    (stage,) = loopfold.load(tmp_path / "run").config.stages
    assert stage.attention.lines == ("row", "column", "box")


def test_a_race_leaves_the_run_as_its_flags_would(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "_budget_of_each", lambda budget, entrants: budget)
    monkeypatch.setattr(race, "MARGIN", 0.6)
    for name, flags in ("raced", {}), ("given", {"lines": False}):
        loopfold.train_reasoning(data=mazes(), out=tmp_path / name, **QUICK | flags)
    raced, given = (tmp_path / name / "model.safetensors" for name in ("raced", "given"))
    assert raced.read_bytes() == given.read_bytes()


@pytest.mark.parametrize("size", [4, 6])
def test_an_augmented_sudoku_is_still_one(size):
    problem = Problem(*sudoku(size * size // 2, Random(0), size), "a row")
    augment = Augmentation(["symmetries", "relabel"], GRIDS, [problem], boxes=True)
    changed = [augment(problem, Random(seed)) for seed in range(20)]
    assert len({one.prompt for one in changed}) > 10
    for prompt, answer, _ in changed:
        assert all(given in ("0", cell) for given, cell in zip(prompt, answer, strict=True))
        cells = [(r, c, n) for r, row in enumerate(answer.split()) for c, n in enumerate(row)]
        assert len({(r // 2, c // (size // 2), n) for r, c, n in cells}) == size * size


def test_ones_own_augmentation_gets_rows_and_is_checked(train):
    def cut(prompt, answer, rng):
        return prompt, answer[1:]

    with pytest.raises(LoopfoldError, match="after cut: the answer has 6 rows of 7 cells"):
        train(data=mazes(), augment=cut)


def test_a_loop_is_compared_with_unshared_blocks_on_grids(tmp_path):
    options = {"objective": "reasoning", "task": "maze", "max_length": 7, "seeds": 1}
    assert len(loopfold.compare(["1x2", "2"], out=tmp_path, **options | QUICK)["ranking"]) == 2
