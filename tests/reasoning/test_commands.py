import json
from random import Random

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from loopfold.reasoning.grades import Grade
from loopfold.reasoning.options import TrainReasoning
from loopfold.reasoning.setup import Material, ReasonerSetup
from loopfold.training.setup import Stored
from tests.support import write_csv, write_jsonl, write_workbook

QUICK = {"steps": 2, "width": 16, "batch_size": 4}


def sums(length, rng):
    digits = [rng.randrange(3) for _ in range(length)]
    return digits, sum(digits) % 3


def rows(lengths, count=100, between=" "):
    pairs = (sums(lengths[n % len(lengths)], Random(n)) for n in range(count))
    return [(between.join(map(str, digits)), str(total)) for digits, total in pairs]


def records(path, pairs):
    return write_jsonl(path, [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    out = tmp_path_factory.mktemp("reasoner") / "run"
    options = {"max_length": 5, "width": 32, "batch_size": 16, "learning_rate": 0.01}
    loopfold.train_reasoning(task="parity", steps=300, out=out, **options)
    return out


@pytest.fixture
def train(tmp_path):
    return lambda **options: loopfold.train_reasoning(out=tmp_path / "run", **QUICK | options)


def test_short_problems_teach_long_ones_which_take_more_passes(reasoner):
    result = loopfold.evaluate(reasoner, lengths=[8, 20], problems=20)
    passes = result["passes_by_length"]
    assert result["accuracy"] > 0.9 and passes["20"] > 1.5 * passes["8"]
    assert loopfold.evaluate(reasoner, lengths=[20], problems=20, loops=5)["accuracy"] < 0.8


def test_longer_problems_are_scored_apart(reasoner):
    result = loopfold.evaluate(reasoner, lengths=[5, 20], problems=20, loops=8)
    by_length = result["accuracy_by_length"]
    assert result["accuracy"] == by_length["5"] > by_length["20"] == result["longer_accuracy"]


def test_training_scores_longer_problems_apart(train, monkeypatch):
    def grade(model, problems):
        return [Grade(None, [len(problem.prompt.split()) <= 8], 0.0) for problem in problems]

    monkeypatch.setattr("loopfold.reasoning.objective.grade", grade)
    result = train(task="parity", max_length=8)
    assert (result["accuracy"], result["error"], result["longer_accuracy"]) == (1, 0, 0)


def test_the_tokenizer_writes_the_models_input_and_reads_its_answer(reasoner):
    model = loopfold.load(reasoner)
    ids = model.tokenizer.encode(" 1 0  1 1")
    assert model.tokenizer.decode(ids) == "1 0 1 1"
    answer = model(torch.tensor([ids]), loops=6).logits.argmax(-1)[:, -1:]
    assert model.tokenizer.decode(answer) == model.solve(["1 0 1 1"], loops=6)[0].answer
    with pytest.raises(LoopfoldError, match="never saw the symbol '2'"):
        model.tokenizer.encode("1 2")


def test_a_file_is_answered_in_its_order(reasoner, tmp_path, capsys):
    path = write_csv(tmp_path / "t.csv", [["question"], ["1 0  1 1"], ["1 1"], ["0 1 0 0"]])
    assert loopfold.predict(reasoner, path)["predictions"] == ["1", "0", "1"]
    assert main(["predict", str(reasoner), str(path)]) == 0
    assert capsys.readouterr().out.startswith("question,prediction,passes\n1 0  1 1,1,")


def test_a_problem_that_never_settles_stops_at_the_limit_and_is_counted(reasoner):
    result = loopfold.evaluate(reasoner, lengths=[11], problems=3, threshold=0)
    assert (result["unsettled"], result["passes_by_length"]["11"]) == (3, 3 * 10 + 16)


def test_a_row_is_solved_as_it_would_be_alone(reasoner):
    model, prompts = loopfold.load(reasoner), ["1 1 0 1 1 0", "0 0 0 0 0 0", "1", "0 0 0 0 0 1"]
    assert model.solve(prompts) == [model.solve([prompt])[0] for prompt in prompts]


def test_the_report_has_its_figures(reasoner):
    probe, page = json.loads((reasoner / "probe.json").read_text()), reasoner / "report.html"
    assert len(probe["lengths"][0]["by_passes"]) == len(probe["pass_counts"]) and probe["spread"]
    for caption in "Passes taken", "Exact match with fixed passes", "One problem":
        assert caption in page.read_text("utf-8")


@pytest.mark.parametrize(("between", "unit"), [(" ", "words"), ("", "characters")])
def test_a_workbooks_symbols_are_inferred_and_shown(between, unit, train, tmp_path, caplog):
    caplog.set_level("INFO")
    pairs = rows(range(1, 7), between=between)
    train(data=write_workbook(tmp_path / "t.xlsx", Sheet=[("Input", "Output"), *pairs]))
    assert f"the {unit} 0 1 2" in caplog.text
    held_out = loopfold.evaluate(tmp_path / "run")["problems"]
    result = loopfold.evaluate(tmp_path / "run", data=records(tmp_path / "t.jsonl", pairs))
    assert result["trained_on"] + held_out == result["problems"] == len(set(pairs))


def test_a_generator_of_ones_own_is_needed_again_to_score(train, tmp_path):
    train(task=sums, max_length=6, halting_gate=True, copy_gate=True)
    assert loopfold.evaluate(tmp_path / "run", task=sums, lengths=[9], problems=4)["problems"] == 4
    with pytest.raises(LoopfoldError, match="give it again in --task"):
        loopfold.evaluate(tmp_path / "run")


@pytest.mark.parametrize("options", [{"task": "arithmetic"}, {"task": "copy", "nested": True}])
def test_a_nested_answer_starts_at_the_last_symbol_of_the_prompt(options, train, tmp_path):
    train(max_length=4, layout="1x1", two_sided=False, **options)
    model = loopfold.load(tmp_path / "run")
    assert model.config.stages[0].copy_gate and model.head.weight is model.input.embedding.weight
    # The third id of each row stands where the separator would.
    first, other_separator, other_symbol = model(
        torch.tensor([[0, 1, 2], [0, 1, 3], [0, 0, 2]])
    ).logits[:, 2]
    torch.testing.assert_close(first, other_separator)
    assert not torch.allclose(first, other_symbol)


def test_steps_that_share_a_draw_of_expressions_take_it_from_short_to_long():
    options = TrainReasoning(task="listops", max_length=2, batch_size=8, out="unused")
    setup = ReasonerSetup.of(options, Material(options), Stored())
    objective, other = setup.objective(), setup.objective()
    batches = [objective.batch(step, range(8))[0].ids for step in range(4)]
    sizes = [size for ids in batches for size in (ids >= 0).sum(1).tolist()]
    assert sizes == sorted(sizes) and batches[0].shape[1] < batches[3].shape[1]
    assert torch.equal(other.batch(3, range(6, 8))[0].ids, batches[3][6:])


def test_an_expression_may_go_without_the_copy_gate(train, tmp_path):
    train(task="listops", max_length=2, layout="1x1", copy_gate=False)
    (stage,) = loopfold.load(tmp_path / "run").config.stages
    assert (stage.copy_gate, stage.loop.inject) == (None, "add")


@pytest.mark.parametrize("task", ["copy", "addition", "listops", "sort"])
def test_an_interrupted_run_ends_with_the_same_bits(task, tmp_path, fail_at_step):
    options = QUICK | {"task": task, "max_length": 4, "steps": 4, "layout": "1x1"}
    loopfold.train_reasoning(out=tmp_path / "whole", **options)
    with fail_at_step(2):
        loopfold.train_reasoning(out=tmp_path / "resumed", **options)
    loopfold.train_reasoning(out=tmp_path / "resumed", **options)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_a_loop_is_compared_with_its_flat_control(tmp_path):
    options = {"objective": "reasoning", "task": "parity", "max_length": 5, "seeds": 1}
    result = loopfold.compare(["1x2", "2"], out=tmp_path, **options | QUICK)
    assert result["metric"] == "error" and len(result["ranking"]) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("1 7", "0"), "line 2: training never saw the symbol '7'"),
        ((" ", "0"), "line 2: the prompt is empty"),
        (("1  0", "0"), "line 2: the prompt '1 0' has the answer '0', but '1' in .*line 1"),
        (("1 " * 3000, "0"), "line 2: a problem may have 2,048 symbols"),
    ],
    ids=range(4),
)
def test_a_bad_row_is_named(row, message, reasoner, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        loopfold.evaluate(reasoner, data=records(tmp_path / "t.jsonl", [("1 0", "1"), row]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --task or --data"),
        ({"task": "parrity"}, "parity"),
        ({"task": "listops", "max_length": 20}, "length of a problem of listops"),
        ({"task": lambda length, rng: "1"}, "must give a prompt and its answer"),
        ({"task": "parity", "min_loops": 2}, "leave out --min-loops"),
    ],
    ids=range(5),
)
def test_bad_settings_are_refused_before_anything_is_written(options, message, train, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        train(**options)
    assert not (tmp_path / "run").exists()
