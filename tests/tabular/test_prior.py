import numpy as np

from loopfold.tabular.objective import draw_table


def test_tables_have_their_shape_and_every_kind_of_column_and_target():
    seen = set()
    for seed in range(300):
        columns, classes = 1 + seed % 24, seed % 2 == 0
        x, y = draw_table(np.random.default_rng(seed), 90, columns, classes)
        assert x.shape == (90, columns) and np.isfinite(y).all() and not np.isinf(x).any()
        filled = np.nan_to_num(x)
        signs = {
            "gaps": np.isnan(x).any(),
            "categories": (np.isin(filled, [-1, 0, 1]).all(0)).sum() > 2,
            "several classes": classes and len(set(y)) > 4,
            "imbalance": classes and len(set(y)) == 2 and y.mean() < 0.15,
            "numbers": len(set(y)) == 90,
        }
        seen |= {name for name, shown in signs.items() if shown}
    assert seen == set(signs)


def test_the_seed_decides_the_table():
    one, again = (draw_table(np.random.default_rng(3), 50, 7, True) for _ in range(2))
    np.testing.assert_array_equal(np.column_stack(one), np.column_stack(again))
