from random import Random
from statistics import median

import pytest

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


def test_test_problems_never_occur_in_training():
    source = TaskSource(TaskGenerator("parity"), 7, None)
    trained = {source.draw(7, Random(seed)).prompt for seed in range(2000)}
    tested = {problem.prompt for problem in source.task.fresh(7, 1000, 0, source.format)}
    assert tested and not trained & tested and len(trained | tested) == 2**7
