from loopfold.report.text import table


def test_a_table_is_plain_aligned_text_whatever_its_cells_hold():
    rows = [["", "loss"], ["[b]:x:", 1234], ["漢字", None], ["w" * 200, 0.5]]
    assert table(rows[:3]) == "         loss\n[b]:x:  1,234\n漢字        -"
    assert table(rows).endswith("\n" + "w" * 200 + "  0.5000")
