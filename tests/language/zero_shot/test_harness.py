"""Our adapter against the harness's own, on made-up items."""

import copy

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.config.group import AggMetricConfig
from lm_eval.models.huggingface import HFLM

import loopfold
from loopfold import LoopfoldError, errors
from loopfold.language.zero_shot.tasks import TASKS, load_tasks, read_task, score_tasks
from tests.support import prose, write_jsonl

TEXTS = [prose(1, seed).strip() for seed in range(12)]
WORDS = ["harbour", "letter", "boats"]
ITEMS = {
    "lambada/test": [{"text": f"{a} {b[:-1]}"} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)],
    "blimp/all": [
        {"sentence_good": text, "sentence_bad": text[::-1], "UID": part}
        for part, texts in {"adjunct_island": TEXTS[:2], "causative": TEXTS[2:6]}.items()
        for text in texts
    ],
    "cbt/NE_test": [
        {
            "sentences": TEXTS[:2],
            "question": "Zoë's \"a\" XXXXX , 'so'",
            "options": WORDS,
            "answer": w,
        }
        for w in WORDS
    ],
    "hellaswag/val": [
        {"activity_label": "A", "ctx_a": text, "ctx_b": "", "endings": TEXTS[:4], "label": "2"}
        for text in TEXTS
    ],
    "piqa/valid": [{"goal": text, "sol1": TEXTS[0], "sol2": text[:9]} for text in TEXTS],
    "arc_easy/test": [{"question": text, "choices": WORDS, "label": 1} for text in TEXTS],
    "arc_easy/dev": [{"question": "Not this split?", "choices": WORDS, "label": 0}],
}


@pytest.fixture
def folder(tmp_path):
    for name, items in ITEMS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / f"{name}.jsonl", items)
    (tmp_path / "piqa" / "valid-labels.lst").write_text("0\n1\n1\n" * 4)
    return tmp_path


@pytest.fixture(scope="module")
def adapters(trained, tmp_path_factory):
    torch.manual_seed(0)
    out = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(
        **{"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 301},
        **{"num_attention_heads": 2, "max_position_embeddings": 96, "initializer_range": 0.5},
        **{"bos_token_id": 0, "eos_token_id": 0},
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(trained / "tokenizer.json"), eos_token="<|endoftext|>", bos_token="<s>"
    )
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return loopfold.HarnessLM(loopfold.load(out)), HFLM(model, tokenizer=tokenizer, batch_size=8)


def requests(kind, *arguments):
    return [Instance(kind, {}, one, 0) for one in arguments]


def test_every_task_scores_as_through_the_harnesss_own_adapter(adapters, folder):
    tasks = load_tasks(list(TASKS), folder)
    assert list(tasks["blimp"]["tasks"]) == ["blimp_adjunct_island", "blimp_causative"]
    for name, items in zip(TASKS, (12, 6, 3, 12, 12, 12), strict=True):
        ours, theirs = (score_tasks(adapter, tasks[name], None) for adapter in adapters)
        assert ours.items == items and ours.metrics == pytest.approx(theirs.metrics, rel=1e-3)


def test_cbt_scores_each_word_with_the_rest_of_its_sentence(folder):
    task = load_tasks(["cbt"], folder)["cbt"]["tasks"]["cbt_ne"]
    item = task.eval_docs[1]
    assert task.doc_to_text(item) == f'{TEXTS[0]} {TEXTS[1]} Zoë\'s "a"'
    assert task.doc_to_choice(item) == [f"{word} , 'so'" for word in WORDS]
    assert task.doc_to_target(item) == 1


def test_whole_texts_and_generation(adapters):
    texts = requests("loglikelihood_rolling", (prose(20),), ("The",))
    ours, theirs = (adapter.loglikelihood_rolling(texts) for adapter in adapters)
    assert ours == pytest.approx(theirs, rel=1e-4)
    asked = [(text, {"until": ["a", "\n"], "max_gen_toks": 9}) for text in TEXTS[:3]]
    ours, theirs = (
        adapter.generate_until(requests("generate_until", *asked)) for adapter in adapters
    )
    assert [text.rstrip("\ufffd") for text in ours] == [text.rstrip("\ufffd") for text in theirs]


def test_odd_pairs_score_alike(adapters):
    pairs = [("", "The"), ("", "<s>The"), ("The ", "boats"), (prose(40), " a"), ("a<s>", "<s>b")]
    ours, theirs = (a.loglikelihood(requests("loglikelihood", *pairs)) for a in adapters)
    assert torch.allclose(torch.tensor(ours), torch.tensor(theirs), atol=1e-3)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        (prose(40), {"max_gen_toks": 20}),
        ("The", {"max_tokens": 3}),
        ("The", {"max_new_tokens": 5, "until": "e", "num_beams": 1}),
        ("The", {"max_gen_toks": 5, "temperature": 0.7, "do_sample": False}),
        ("The", {"max_gen_toks": 5, "temperature": 3.0, "top_k": 1}),
    ],
    ids=range(5),
)
def test_odd_generations_are_alike(prompt, settings, adapters):
    ours, theirs = (
        a.generate_until(requests("generate_until", (prompt, settings))) for a in adapters
    )
    assert ours[0].rstrip("\ufffd") == theirs[0].rstrip("\ufffd")


def test_a_special_token_stops_a_generation_and_an_unknown_argument_is_refused(adapters):
    ours = loopfold.HarnessLM(copy.deepcopy(adapters[0].model))
    first = ours.model.generate(torch.tensor([ours.tok_encode("The")]), 1)[0, -1]
    ours.model.head.weight.data[300] = 1.01 * ours.model.head.weight.data[first]
    asked = [("The", {"max_gen_toks": 9, "until": until}) for until in ([], ["<s>"])]
    free, stopped = ours.generate_until(requests("generate_until", *asked))
    assert free and not stopped
    with pytest.raises(LoopfoldError, match="num_beams is not supported"):
        ours.generate_until(requests("generate_until", ("The", {"num_beams": 2})))


def test_a_token_that_spans_context_and_continuation_is_scored(adapters):
    ours = adapters[0]
    word = next(w for w in ("the", "cap", "er", "le") if len(ours.tok_encode(f" {w}", False)) == 1)
    pairs = [(f"The {word[:-1]}", word[-1]), ("The", f" {word}")]
    (inside, _), (whole, _) = ours.loglikelihood(requests("loglikelihood", *pairs))
    assert inside == pytest.approx(whole) and inside < -0.1


@pytest.mark.parametrize("last", ["<s>", "<|endoftext|>"])
def test_a_stop_string_may_hold_a_special_token(last, adapters, monkeypatch):
    ours = adapters[0]

    def scripted(model, prompts, sampling, depth, on_token, *_, **__):
        any(on_token(0, token) for token in ours.tok_encode(f"A. B<s> C.{last}", False))

    monkeypatch.setattr("loopfold.language.streaming.continue_rows", scripted)
    for stop, text in (f".{last}", "A. B C"), ("<s> C", "A. B"), (f"!{last}", "A. B C."):
        assert ours.generate_until(requests("generate_until", ("The", {"until": [stop]}))) == [text]


def test_eval_gives_a_row_for_each_task(trained, folder):
    result = loopfold.evaluate(
        trained, data=folder, tasks=["BLiMP,arc-easy"], limit=3, loops="auto"
    )
    scores = result["tasks"]
    assert (scores["blimp"], scores["arc_easy"]["items"]) == ({"items": 5, "acc": 1}, 3)
    assert (
        result["accuracy"] == (1 + scores["arc_easy"]["acc"]) / 2 and "acc_norm" in result["table"]
    )


def test_quiet_tasks_draw_no_progress(trained, folder, capfd):
    loopfold.evaluate(trained, data=folder, tasks="all", quiet=True)
    assert capfd.readouterr() == ("", "")


def test_the_hubs_form_of_arc_reads_as_the_plain_one(folder):
    plain = read_task(folder, "arc_easy")
    lettered = {"choices": {"text": WORDS, "label": ["A", "B", "C"]}, "answerKey": "B"}
    write_jsonl(folder / "arc_easy/test.jsonl", [{"question": t, **lettered} for t in TEXTS])
    assert read_task(folder, "arc_easy") == plain


@pytest.mark.parametrize(
    ("task", "file", "text", "message"),
    [
        ("piqua", None, "", "unknown task 'piqua'.*did you mean piqa"),
        ("piqa", "piqa/valid-labels.lst", "0\n", "1 labels for 12 rows"),
        ("lambada", "lambada/test.jsonl", '{"txt": "a b"}', "line 1 needs a text in 'text'"),
        ("arc_easy", "arc_easy/test.jsonl", '{"choices": ["a"], "label": 4}', "label is '4'"),
        ("blimp", "blimp/x.csv", "sentence_good,sentence_bad,UID\nA b,b A,x", "no part called 'x'"),
    ],
)
def test_bad_tasks(task, file, text, message, trained, folder):
    if file:
        (folder / file).write_text(text)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.evaluate(trained, data=folder, tasks=task)


def test_a_missing_folder_or_extra_is_named(trained, tmp_path, monkeypatch):
    with pytest.raises(LoopfoldError, match="has no files of cbt"):
        loopfold.evaluate(trained, data=tmp_path, tasks="cbt")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(LoopfoldError, match=r"pip install .*\[lm-eval\]"):
        loopfold.evaluate(trained, tasks="piqa")


def test_a_group_of_the_harness_keeps_its_own_aggregate(adapters, folder):
    loaded = load_tasks(["blimp"], folder)["blimp"]
    parts = [
        score_tasks(adapters[0], {"tasks": {name: task}, "groups": {}, "group_map": {}}, None)
        for name, task in loaded["tasks"].items()
    ]
    loaded["groups"]["local_blimp"].aggregate_metric_list = [AggMetricConfig(metric="acc")]
    by_size = sum(part.items * part.metrics["acc"] for part in parts) / 6
    assert score_tasks(adapters[0], loaded, None).metrics == {"acc": pytest.approx(by_size)}
