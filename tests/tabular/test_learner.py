"""Laws of the table learner, in float64 with every weight drawn."""

import pytest
import torch

import loopfold
from loopfold.config.cost import cost
from loopfold.nn.sequence import BlockContext
from loopfold.tabular.config import table_config
from loopfold.tabular.learner import TableInfo, TableLearner

EXAMPLES = 12


def drawn(layout="1x3"):
    model = TableLearner(table_config(layout, width=16)).double().eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.2)
    return model


def tables():
    x = torch.randn(2, 20, 5, dtype=torch.float64).exp()
    x[torch.rand(x.shape) < 0.1] = torch.nan
    y = torch.stack([torch.arange(EXAMPLES) % 2, torch.randn(EXAMPLES)]).double()
    return x, y, torch.tensor([True, False])


def answers(model, x, y, binary):
    out = model(x, y, binary)
    return torch.cat([out.log_odds[..., None], out.mean[..., None], out.quantiles], -1)


@pytest.mark.parametrize("layout", ["1x3", "2", "1-1x2-1"])
def test_neither_order_nor_units_nor_other_new_rows_matter(layout):
    model, (x, y, binary) = drawn(layout), tables()
    usual = answers(model, x, y, binary)
    assert usual.std(1).min() > 1e-6
    order = torch.randperm(EXAMPLES)
    shuffled = torch.cat([x[:, order], x[:, EXAMPLES:]], 1)[..., torch.randperm(5)]
    torch.testing.assert_close(answers(model, shuffled, y[:, order], binary), usual)
    torch.testing.assert_close(answers(model, x * 1e300 / 1e3 + 1e298, y, binary), usual)
    torch.testing.assert_close(answers(model, x[:, : EXAMPLES + 1], y, binary), usual[:, :1])


@pytest.mark.parametrize("layout", ["1x3", "1-1x2-1"])
@pytest.mark.parametrize("weights", [None, torch.full([EXAMPLES], 3.0).double()])
def test_reading_and_then_answering_equals_one_call(layout, weights):
    model, (x, y, binary) = drawn(layout), tables()
    x = torch.cat([x, x + 1], 1)
    memory = model.read(x[:, :EXAMPLES], y, binary, weights=weights)
    for end in EXAMPLES + 1, None:  # a few rows attend in another way than many
        (found,) = model.answer([memory], [x[:, EXAMPLES:end]])
        torch.testing.assert_close(found, model(x[:, :end], y, binary))


def test_tables_of_different_sizes_are_answered_together_as_they_are_alone():
    model, (x, y, binary) = drawn(), tables()
    memories = [
        model.read(x[:, :EXAMPLES], y, binary),
        model.read(x[1:, :7, :3], y[1:, :7], binary[1:]),
    ]
    cells = [x[:, -1:], x[1:, -1:, :3]]
    alone = [model.answer([memory], [own])[0] for memory, own in zip(memories, cells, strict=True)]
    torch.testing.assert_close(model.answer(memories, cells), alone)


def test_attention_equals_its_formula():
    attention, n = drawn().trunk.stages[0].blocks[0].attention, EXAMPLES
    x, points = torch.randn(1, 20, 16).double(), torch.randn(1, 9, 20, 4).double()
    frame = TableInfo.of(points, n)
    q, k, v = (
        part(x[0]).unflatten(-1, (heads, -1)).transpose(0, 1)
        for part, heads in ((attention.query, 3), (attention.key, 3), (attention.value, 10))
    )
    itself, near, along = torch.eye(20, n, dtype=torch.bool), points[0, :3], points[0, 3:]
    distances = torch.cdist(near, near[:, :n]).square()
    scores = q[..., :-1] @ k[:, :n].mT - q[..., -1:].exp() * distances / 2
    weights = [
        scores.masked_fill(itself, -torch.inf).softmax(-1),
        (along @ along[:, :n].mT).masked_fill(itself, 0) / n,
        torch.full((1, 20, n), 1 / n, dtype=torch.float64),
    ]
    expected = attention.output((torch.cat(weights) @ v[:, :n]).transpose(0, 1).flatten(1))
    torch.testing.assert_close(attention(x, x, x, BlockContext(frame, frame))[0][0], expected)


def test_it_is_counted_saved_and_loaded(tmp_path):
    model, inputs = drawn("1-1x2").float(), tables()
    assert cost(model.config).parameters == sum(weight.numel() for weight in model.parameters())
    loopfold.save(model, tmp_path)
    assert torch.equal(answers(loopfold.load(tmp_path), *inputs), answers(model, *inputs))


def test_the_kernel_gives_the_attention_and_the_gradients_of_torch():
    def results(dtype):
        torch.manual_seed(0)
        attention = drawn().trunk.stages[0].blocks[0].attention.to(dtype)
        x, points = (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)
        frame = TableInfo.of(points, 37)
        out = attention(x, x, x, BlockContext(frame, frame))[0]
        return [part.float() for part in (out, *torch.autograd.grad(out.sum(), (x, points)))]

    shapes = (2, 70, 16), (2, 9, 70, 4)
    found, expected = results(torch.float32), results(torch.float64)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
