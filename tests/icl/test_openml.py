import pytest
import torch
from sklearn.model_selection import train_test_split
from torch.testing import assert_close

from loopfold import LoopfoldError
from loopfold.icl.openml import Rows, Tables, TableSplit, held_out_prompts, read_split

ROWS = [(1000.5 + 7 * i, -(i % 7) / 4, i % 2) for i in range(100)]
CLEAN = "size,depth,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in ROWS)


def read(tmp_path, content, dims=4):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_split(tmp_path / "t.csv", dims, examples=4)


def test_a_table_is_standardised_padded_in_front_and_split_as_in_the_paper(tmp_path):
    values = torch.tensor(ROWS).double()
    standard = ((values - values.mean(0)) / values.std(0, correction=0))[:, :2].float()
    parts = train_test_split(range(100), test_size=0.05, random_state=2021)
    for (xs, ys), part in zip(read(tmp_path, CLEAN), parts, strict=True):
        assert_close(xs, torch.cat([torch.zeros(len(part), 2), standard[part]], 1))
        assert ys.tolist() == [ROWS[i][2] for i in part]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=|\n" + CLEAN.replace(",", "|"),
        "Survey, 2020\n\n" + CLEAN.replace("\n", ",,\n\n"),
        CLEAN.replace(",", " , ").replace("-", "−"),
        CLEAN.partition("\n")[2],
        f"```csv\n{CLEAN}```\n".replace(".", "\N{FULLWIDTH FULL STOP}"),
        CLEAN.replace("size,depth,label", "0,1,2"),
        CLEAN.replace(",0\n", ",No\n").replace(",1\n", ",YES\n"),
        "Label,note,size,depth\n" + "".join(f'{y},"a, ""b""","{a:,}",{b}\n' for a, b, y in ROWS),
    ],
    ids=range(10),
)
def test_however_it_was_saved_it_reads_the_same(content, tmp_path):
    assert_close(read(tmp_path, content), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("a,b,label\n", "no rows"),
        (CLEAN.replace("1007.5,", "N/A,"), "line 3, column 'size': 'N/A' is not a finite"),
        (CLEAN.replace("1007.5,", "1,007.5,"), "line 3 has 4 cells"),
        (CLEAN + "1,2\n", "line 102, column 'label' is empty"),
        (CLEAN + "1,2,2\n", "two classes, not 3"),
        ("\n".join(CLEAN.splitlines()[:81]), "rows, and 81 are needed"),
        ("a;label\n1,234;0\n2,345;1\n", "decimals or thousands"),
        ("a,label\nx,0\ny,1\n", "no numeric column"),
        ("a,b,c,d,e,label\n1,2,3,4,5,0\n1,2,3,4,5,1\n", "with --dims 5"),
    ],
    ids=range(10),
)
def test_what_cannot_be_used_is_explained(content, message, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("size", [5, 60])
def test_a_prompt_has_distinct_rows_of_one_table(size):
    def rows(first):
        return Rows(first + torch.arange(size)[:, None], torch.zeros(size))

    tables = Tables([TableSplit(rows(0), rows(500)), TableSplit(rows(100), rows(600))])
    batches = [tables.prompts(30, 5, seed)[0][..., 0] for seed in range(8)]
    assert {tuple((batch // 100).unique().tolist()) for batch in batches} == {(0,), (1,)}
    tested = held_out_prompts(rows(0), examples=4)[0][..., 0]
    assert tested[:, -1].tolist() == list(range(size)) * 5
    assert all(len(prompt.unique()) == 5 for prompt in [*torch.cat(batches), *tested])
