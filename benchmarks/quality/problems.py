"""Problems that the reasoning benchmark writes to files, since they are not built in."""

from loopfold.reasoning.puzzles import sudoku

WALLS, NODES = 0.35, "abcdef"


def digit_sum(length, rng):
    digits = rng.choices(range(10), k=length)
    return " ".join(map(str, digits)), str(sum(digits) % 5)


def small_sudoku(givens, rng):
    """A 4x4 Sudoku on one line, as files of puzzles have them."""
    return tuple(grid.replace("\n", "") for grid in sudoku(givens, rng, size=4))


def flood_fill(size, rng):
    """Marks the cells that water reaches from its source, among random walls."""
    cells = {(r, c): "#" if rng.random() < WALLS else "." for r in range(size) for c in range(size)}
    source = rng.choice(list(cells))
    cells[source] = "S"
    filled, edge = dict(cells), [source]
    while edge:
        r, c = edge.pop()
        for near in (r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1):
            if filled.get(near) == ".":
                filled[near] = "o"
                edge.append(near)
    return tuple(
        "\n".join("".join(grid[r, c] for c in range(size)) for r in range(size))
        for grid in (cells, filled)
    )


def unmatched_brackets(length, rng):
    """Marks with 1 each bracket that has no partner."""
    brackets, marks, opened = rng.choices("()", k=length), ["1"] * length, []
    for place, bracket in enumerate(brackets):
        if bracket == "(":
            opened.append(place)
        elif opened:
            marks[place] = marks[opened.pop()] = "0"
    return "".join(brackets), "".join(marks)


def pointer_chasing(hops, rng):
    """Lists a new permutation as pairs, and follows it from a node, once for each arrow."""
    pointers = dict(zip(rng.sample(NODES, len(NODES)), rng.sample(NODES, len(NODES)), strict=True))
    first = node = rng.choice(NODES)
    for _ in range(hops):
        node = pointers[node]
    pairs = " ".join(f"{source} {target.upper()}" for source, target in pointers.items())
    return f"{pairs} {first}{' >' * hops}", node
