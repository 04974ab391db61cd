from operator import eq
from random import Random
from statistics import median

import pytest

from loopfold.reasoning.notation import Notation
from loopfold.reasoning.puzzles import sudoku
from loopfold.reasoning.sources import TaskGenerator, TaskSource
from loopfold.reasoning.tasks import BIJECTIONS, TASKS


def drawn(task, length):
    return [TASKS[task].generator(length, Random(seed)) for seed in range(30)]


def nesting(prompt):
    return max(prompt[:end].count("(") - prompt[:end].count(")") for end in range(len(prompt)))


def test_bits_are_counted_copied_and_added():
    assert all(int(answer) == p.count("1") % 2 for p, answer in drawn("parity", 9))
    assert all(p == answer and len(p.split()) == 9 for p, answer in drawn("copy", 9))
    for prompt, answer in drawn("addition", 9):
        a, b, total = (bits.replace(" ", "") for bits in (*prompt.split("+"), answer))
        assert int(a, 2) + int(b, 2) == int(total, 2) and (len(a), len(total)) == (9, 10)


@pytest.mark.parametrize(("task", "direction"), [("lookup", 1), ("reversed-lookup", -1)])
def test_a_lookup_applies_its_bijections_in_turn(task, direction):
    assert [sorted(table) for table in BIJECTIONS.values()] == [list(range(8))] * 9
    for prompt, answer in drawn(task, 3):
        x, f, g, h = prompt.split()[::direction]
        assert int(answer) == BIJECTIONS[h][BIJECTIONS[g][BIJECTIONS[f][int(x)]]]


@pytest.mark.parametrize("depth", [1, 5, 8])
def test_expressions_have_their_value_and_depth(depth):
    for prompt, answer in drawn("arithmetic", depth):
        assert eval(prompt) % 10 == int(answer) and nesting(prompt) == depth
        assert len(prompt.split()) <= 50
    names = {"min": min, "max": max, "med": lambda v: int(median(v)), "sum": lambda v: sum(v) % 10}

    def value(symbols):
        if (first := next(symbols)) != "(":
            return None if first == ")" else int(first)
        return names[next(symbols)](list(iter(lambda: value(symbols), None)))

    for prompt, answer in drawn("listops", depth):
        assert value(iter(prompt.split())) == int(answer) and nesting(prompt) >= depth
        assert len(prompt.split()) <= 50


def test_digits_are_summed_and_sorted():
    for prompt, answer in drawn("prefix-sums", 9):
        digits = list(map(int, prompt.split()))
        assert answer.split() == [str(sum(digits[: n + 1]) % 5) for n in range(9)]
    assert all(sorted(p.split()) == answer.split() for p, answer in drawn("sort", 9))


@pytest.mark.parametrize("size", [5, 11, 12])
def test_a_maze_is_a_tree_and_its_answer_one_path(size):
    def cells(text, kinds):
        rows = text.split("\n")
        assert list(map(len, rows)) == [size] * size
        return {(r, c) for r, row in enumerate(rows) for c, one in enumerate(row) if one in kinds}

    def degrees(places):
        steps = (0, 1), (1, 0), (0, -1), (-1, 0)
        return {(r, c): sum((r + i, c + j) in places for i, j in steps) for r, c in places}

    for prompt, answer in drawn("maze", size):
        assert answer.replace("o", ".") == prompt
        passages, path = degrees(cells(prompt, ".SG")), degrees(cells(answer, "oSG"))
        assert sum(passages.values()) == 2 * (len(passages) - 1) and min(passages.values()) > 0
        assert {cell for cell in path if path[cell] != 2} == cells(prompt, "SG")


@pytest.mark.parametrize(
    ("size", "box", "givens"), [(4, (2, 2), 5), (6, (2, 3), 12), (9, (3, 3), 32)]
)
def test_a_sudoku_has_its_givens_and_one_solution(size, box, givens):
    lines = [
        (n // size, n % size, (n // size // box[0], n % size // box[1])) for n in range(size**2)
    ]
    peers = [[n for n, other in enumerate(lines) if any(map(eq, own, other))] for own in lines]

    def solutions(text):
        empty = (n for n, digit in enumerate(text) if digit == "0")
        free = {n: set("123456789"[:size]) - {text[peer] for peer in peers[n]} for n in empty}
        if not free:
            return [text]
        n = min(free, key=lambda n: len(free[n]))
        return [one for digit in free[n] for one in solutions(text[:n] + digit + text[n + 1 :])]

    for seed in range(3):
        prompt, answer = (text.replace("\n", "") for text in sudoku(givens, Random(seed), size))
        assert len(prompt.replace("0", "")) == givens and solutions(prompt) == [answer]


def test_test_problems_never_occur_in_training():
    task = TaskGenerator("parity")
    source = TaskSource(task, 7, task.sample(7), Notation("words"))
    trained = {source.draw(7, Random(seed)).prompt for seed in range(2000)}
    tested = {problem.prompt for problem in source.task.fresh(7, 1000, 0, source.format)}
    assert tested and not trained & tested and len(trained | tested) == 2**7
