"""The generators of grids: mazes, and Sudoku with one solution."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, product
from operator import and_, eq
from random import Random

from loopfold.config.attention import box_of

WALL, OPEN, START, GOAL, PATH = "#.SGo"


def maze(size: int, rng: Random) -> tuple[str, str]:
    """Marks the path from start to goal, in a maze that a depth-first search has carved."""
    rooms = [row * size + column for row, column in product(range(1, size - 1, 2), repeat=2)]
    stack, cells = [rng.choice(rooms)], [WALL] * size**2
    parents, unseen = {stack[0]: stack[0]}, set(rooms) - {stack[0]}
    while stack:
        room = stack[-1]
        if not (steps := [n for n in (1, -1, size, -size) if room + 2 * n in unseen]):
            stack.pop()
            continue
        step = rng.choice(steps)
        parents |= {room + step: room, room + 2 * step: room + step}
        unseen.remove(room + 2 * step)
        stack.append(room + 2 * step)
    for cell in parents:
        cells[cell] = OPEN
    start, goal = rng.sample(rooms, 2)
    cells[start], cells[goal] = START, GOAL

    from_start, from_goal = (list(_to_root(cell, parents)) for cell in (start, goal))
    shared = set(from_start) & set(from_goal)
    path = {*from_start, *from_goal} - shared | {next(c for c in from_start if c in shared)}
    solved = [PATH if n in path and cell == OPEN else cell for n, cell in enumerate(cells)]
    return _lines(cells, size), _lines(solved, size)


def _to_root(cell: int, parents: dict[int, int]) -> Iterator[int]:
    yield cell
    while cell != parents[cell]:
        yield (cell := parents[cell])


def sudoku(givens: int, rng: Random, size: int = 9) -> tuple[str, str]:
    """Fills a grid that has so many givens and one solution. An empty cell is a 0.

    Cells of a random full grid are emptied in a random order, unless that allows a second solution.
    """
    board = _board(size)
    while True:
        solved = board.solution(board.everything, board.cells, rng)
        placed = [bit for bit in range(size**3) if solved >> bit & 1]
        kept = board.fewest(rng.sample(placed, len(placed)), givens)
        if len(kept) == givens:
            return _lines(board.digits(kept), size), _lines(board.digits(placed), size)


class _Board:
    """Solves Sudoku on one integer, with a bit for each digit that may stand in each cell."""

    def __init__(self, size: int) -> None:
        self.area, (height, width) = size**2, box_of(size)
        self.cells, self.everything = (1 << self.area) - 1, (1 << size**3) - 1
        self.shifts = range(0, size**3, self.area)
        self.digits_of_first = sum(1 << shift for shift in self.shifts)
        places = product(range(size), repeat=2)
        lines = [(row, column, (row // height, column // width)) for row, column in places]
        peers = [
            sum(1 << n for n, other in enumerate(lines) if any(map(eq, own, other)))
            for own in lines
        ]
        # By bit: the candidates that remain once that digit stands in that cell.
        self.leaves = [
            self.everything & ~(peers[cell] << shift | self.digits_of_first << cell)
            | 1 << shift + cell
            for shift in self.shifts
            for cell in range(self.area)
        ]

    def fewest(self, placed: list[int], givens: int) -> list[int]:
        """Takes out digits in their order, down to `givens`, while the solution stays unique."""
        leaves = (self.leaves[bit] for bit in reversed(placed))
        by_later = list(accumulate(leaves, and_, initial=self.everything))[-2::-1]
        kept: list[int] = []
        by_kept, empty = self.everything, 0
        for number, bit in enumerate(placed):
            if len(kept) + len(placed) - number == givens:
                return kept + placed[number:]
            emptied = empty | 1 << bit % self.area
            if self.solution(by_kept & by_later[number] & ~(1 << bit), emptied):
                kept.append(bit)
                by_kept &= self.leaves[bit]
            else:
                empty = emptied
        return kept

    def solution(self, candidates: int, empty: int, rng: Random | None = None) -> int:
        """Returns the candidates of a solution, or 0. With `rng` it is a random one."""
        while empty:
            once = twice = thrice = 0
            for shift in self.shifts:
                own = candidates >> shift & self.cells
                once, twice, thrice = once | own, twice | once & own, thrice | twice & own
            if once != self.cells:
                return 0
            if not (forced := empty & ~twice):
                return self._by_guessing(candidates, empty, empty & ~thrice or empty, rng)
            empty ^= forced
            for bit in _bits(candidates & forced * self.digits_of_first):
                if not candidates >> bit & 1:
                    return 0
                candidates &= self.leaves[bit]
        return candidates

    def _by_guessing(self, candidates: int, empty: int, among: int, rng: Random | None) -> int:
        cell = among & -among
        choices = list(_bits(candidates & cell * self.digits_of_first))
        for bit in rng.sample(choices, len(choices)) if rng else choices:
            if solved := self.solution(candidates & self.leaves[bit], empty ^ cell, rng):
                return solved
        return 0

    def digits(self, placed: list[int]) -> list[str]:
        by_cell = {bit % self.area: bit // self.area + 1 for bit in placed}
        return [str(by_cell.get(cell, 0)) for cell in range(self.area)]


_board = cache(_Board)


def _bits(number: int) -> Iterator[int]:
    while number:
        yield (bit := number.bit_length() - 1)
        number ^= 1 << bit


def _lines(cells: list[str], columns: int) -> str:
    return "\n".join("".join(cells[n : n + columns]) for n in range(0, len(cells), columns))
