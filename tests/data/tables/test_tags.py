import pytest

from loopfold import LoopfoldError
from loopfold.data.tables.conll import entities, marks_entities, require_known_scheme
from loopfold.data.tables.rows import RowFile


@pytest.mark.parametrize(
    "tags",
    [
        "B-X I-X I-X O B-X B-Y",
        "I-X I-X I-X O I-X I-Y",
        "I-X I-X E-X O E-X E-Y",
        "B-X I-X E-X O S-X S-Y",
        "B-X I-X L-X O U-X U-Y",
        "B_X M_X E_X o S_X S_Y",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    require_known_scheme(tags.split(), "file")
    assert entities(tags.split()) == [(0, 3, "X"), (4, 5, "X"), (5, 6, "Y")]


@pytest.mark.parametrize("tags", ["O X-B X-I", "O B-X Q-X", "O B:X I:X"])
def test_an_unknown_scheme_is_refused(tags):
    with pytest.raises(LoopfoldError, match="no known scheme"):
        require_known_scheme(tags.split(), "file")


def test_bare_tags_mark_entities_and_parts_of_speech_do_not():
    assert marks_entities({"O", "B", "I"}) and not marks_entities({"NN", "VB", "-LRB-", "S"})


def test_a_free_comment_does_not_shift_the_columns_of_conllu(tmp_path):
    words = "1 we we PRON _ _ 0 dep _ _\n2 row row VERB _ _ 0 dep _ _\n".replace(" ", "\t")
    (tmp_path / "t.conllu").write_text(f"# revised in May\n# sent_id = 1\n{words}\n" * 3)
    rows = [row.cells for row in RowFile(tmp_path / "t.conllu")]
    assert rows == [[["we", "row"], ["PRON", "VERB"]]] * 3
