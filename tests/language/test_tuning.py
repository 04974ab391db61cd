"""An answer is learnt with its own question, and no other."""

import json
import math

import pandas
import pytest
import torch
import torch.nn.functional as F
import transformers

import loopfold
from loopfold import LoopfoldError
from loopfold.data.text.store import Mixture, open_store
from loopfold.language.objective import NextToken, TokenBatch
from tests.language.chats import learnt_texts, make_instruct, turns
from tests.support import write_jsonl

THINKING = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ sep_token }}{% endif %}{% for m in messages %}"
    "<turn>{{ m.name or m.role }}\n{% if loop.last and m.reasoning_content %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<over>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
CALL = {"name": "add", "arguments": {"a": 1}}
CHATS = [{"messages": turns("why " * (n % 4) + str(n), f"so {n}")} for n in range(12)]


def total_nats(model, data, **options):
    result = loopfold.evaluate(model, data=data, **options)
    return result["loss"] * result["tokens"]


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "1e-1/3-1"},
        {"layout": "1x2", "learned_positions": True, "bigrams": 64},
        {"layout": "1-1/2-1", "start_token": 300, "template": None},
    ],
    ids=str,
)
def test_packed_chats_cost_what_they_do_singly(settings, trained, book, tmp_path):
    folder = make_instruct(trained, tmp_path / "model", context=200, **settings)
    singly = sum(total_nats(folder, write_jsonl(tmp_path / "one.jsonl", [c])) for c in CHATS)
    data = write_jsonl(tmp_path / "all.jsonl", CHATS)
    assert total_nats(folder, data) == pytest.approx(singly, rel=1e-5)

    loopfold.train_lm(init=folder, data=data, valid=book, steps=1, out=tmp_path / "run")
    store = open_store(tmp_path / "run/tokens")
    objective = NextToken(loopfold.load(folder), Mixture([store]), 1, 0, 200)
    rows = next(objective.train_windows.sources[0].in_order(99))
    assert len(rows) < 6
    packed = objective(TokenBatch(rows, None)).total
    rows = next(
        NextToken(objective.model, Mixture([store]), 1, 0, store.train.answers.longest)
        .train_windows.sources[0]
        .in_order(99)
    )
    assert len(rows) == 12 and objective(TokenBatch(rows, None)).total.item() == pytest.approx(
        packed.item(), rel=1e-5
    )


def test_rows_hold_the_longest_chat_and_what_passes_the_context_is_counted(trained, tmp_path):
    folder = make_instruct(trained, tmp_path / "model", context=400)
    records = [
        {"messages": turns(f"{n}" + "#" * size, "a")} for n, size in enumerate([500] + [300] * 30)
    ]
    run = {"data": write_jsonl(tmp_path / "long.jsonl", records), "steps": 1}
    for steps in 1, 2:
        result = loopfold.train_lm(init=folder, out=tmp_path / "run", **run | {"steps": steps})
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["context"] == 400
    assert loopfold.evaluate(folder, data=run["data"])["conversations_left_out"] == 1
    assert result["conversations_left_out"] == 1
    loopfold.train_lm(
        out=tmp_path / "new", **run | {"layout": "1", "width": 16, "tokenizer": "bytes"}
    )
    assert loopfold.load(tmp_path / "new").config.context == 576
    with pytest.raises(LoopfoldError, match="no conversation fits in 64 tokens"):
        loopfold.train_lm(init=folder, out=tmp_path / "short", context=64, **run)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
            },
            [("<turn>system\nS<over><turn>user\nq<over><turn>assistant\na<over>", "a<over>")],
        ),
        (
            {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add. 1 2 3"},
            [("<turn>user\nAdd.\n\n1 2<over><turn>assistant\n3<over>", "3<over>")],
        ),
        (
            {
                "messages": [
                    {"role": "user", "name": "Al", "content": "q"},
                    {"role": "assistant", "content": "no", "weight": 0},
                    *turns("r", "b"),
                ]
            },
            [
                (
                    "<turn>Al\nq<over><turn>assistant\nno<over><turn>user\nr<over><turn>assistant\nb<over>",
                    "b<over>",
                )
            ],
        ),
        (
            {
                "messages": [
                    *turns("q"),
                    {"role": "assistant", "content": "a", "reasoning_content": "hm"},
                    *turns("r", "b"),
                ]
            },
            [
                ("<turn>user\nq<over><turn>assistant\n(hm)a<over>", "(hm)a<over>"),
                (
                    "<turn>user\nq<over><turn>assistant\na<over><turn>user\nr<over><turn>assistant\nb<over>",
                    "b<over>",
                ),
            ],
        ),
        (
            {
                "tools": [{"name": "add"}],
                "messages": [
                    *turns("q"),
                    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
                ],
            },
            [
                (
                    f'Tools: [{{"name": "add"}}]<turn><turn>user\nq<over>'
                    f"<turn>assistant\n{json.dumps(CALL)}<over>",
                    f"{json.dumps(CALL)}<over>",
                )
            ],
        ),
    ],
    ids=["ShareGPT", "Alpaca", "weight", "thoughts", "tools"],
)
def test_a_template_gets_all_of_a_record(record, expected, suffix, trained, book, tmp_path):
    folder, data = make_instruct(trained, tmp_path / "model", THINKING), tmp_path / f"a.{suffix}"
    write_jsonl(data, [record]) if suffix == "jsonl" else pandas.DataFrame([record]).to_parquet(
        data
    )
    loopfold.prepare(data=book, valid=data, tokenizer=str(folder), out=tmp_path / "tokens")
    assert learnt_texts(tmp_path / "tokens") == expected


TURN = "{% for m in messages %}<turn>{{ m.role }}:"
ASKS = "{% endfor %}{% if add_generation_prompt %}<turn>assistant:"


@pytest.mark.parametrize(
    ("template", "answer", "learnt"),
    [
        (
            TURN + "{{ m.reasoning_content }}<turn>{{ m.content }}<over>" + ASKS + "{% endif %}",
            {"reasoning_content": "it is 42", "content": "42"},
            "it is 42<turn>42<over>",
        ),
        (
            TURN + "{{ m.content.split('</think>')[-1] }}<over>" + ASKS + "<think>\n{% endif %}",
            {"content": "<think>\nhm</think><b>"},
            "hm</think><b><over>",
        ),
        (
            TURN
            + "{{ m.tool_calls | tojson }}<over>"
            + ASKS
            + "{% else %}<|endoftext|>{% endif %}",
            {"content": "", "tool_calls": [{"due": None}]},
            '[{"due": null}]<over>',
        ),
    ],
    ids=["the thought ends as the answer does", "the prompt opens a thought", "a last end token"],
)
def test_an_answer_is_learnt_as_it_would_be_generated(
    template, answer, learnt, trained, book, tmp_path
):
    folder = make_instruct(
        trained, tmp_path / "model", template.replace("| tojson", "| default(0) | tojson")
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [*turns("q"), {"role": "assistant", **answer}]}]
    )
    loopfold.prepare(data=book, valid=data, tokenizer=str(folder), out=tmp_path / "tokens")
    assert learnt_texts(tmp_path / "tokens")[0][1] == learnt


def test_ids_that_are_learnt_past_the_end_of_a_turn_still_give_a_stop_token(trained, tmp_path):
    folder = make_instruct(trained, tmp_path / "base", end_token=0)
    (line,) = loopfold.load(folder).corpus_tokenizer().encode(["\n"])[0]
    rows = [{"input_ids": [n, 9, 301, line], "loss_mask": [0.0, 1, 1, 1]} for n in range(1, 60)]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    loopfold.train_lm(init=folder, data=data, steps=1, out=tmp_path / "run")
    assert loopfold.load(tmp_path / "run").config.stop_tokens == (301,)


def test_the_token_that_ends_an_answer_stops_generation(trained, tmp_path):
    folder, data = (
        make_instruct(trained, tmp_path / "base", THINKING, end_token=0),
        write_jsonl(tmp_path / "a.jsonl", CHATS * 3),
    )
    for steps in 1, 2:
        loopfold.train_lm(init=folder, data=data, steps=steps, out=tmp_path / "run")
    assert loopfold.load(tmp_path / "run").config.stop_tokens == (301,)
    loopfold.export(tmp_path / "run", format="plain", out=tmp_path / "plain")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "plain").eos_token_id == [
        0,
        301,
    ]


def test_every_document_and_window_begins_with_the_start_token(trained, tmp_path):
    folder = make_instruct(trained, tmp_path / "model", None, start_token=300, context=16)
    model = loopfold.load(folder)
    tokenizer, texts = model.corpus_tokenizer(), ["The captain.", "A ship."]

    def nats(ids):
        logits = model(torch.tensor([[300, *ids[:-1]]])).logits[0]
        return F.cross_entropy(logits, torch.tensor(ids), reduction="sum").item()

    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert total_nats(folder, data, context=64) == pytest.approx(
        sum(map(nats, tokenizer.encode(texts))), rel=1e-5
    )
    (ids,) = tokenizer.encode([text := "The captain saw a ship. " * 5])
    (tmp_path / "a.txt").write_text(text)
    parts = (ids[16 * n : 16 * n + 16] for n in range(math.ceil(len(ids) / 16)))
    assert total_nats(folder, tmp_path / "a.txt") == pytest.approx(sum(map(nats, parts)), rel=1e-5)


def test_an_exported_template_gives_the_ids_that_training_saw(trained, book, tmp_path):
    folder = make_instruct(trained, tmp_path / "model", None, start_token=300, end_token=0)
    data = write_jsonl(tmp_path / "a.jsonl", CHATS)
    loopfold.train_lm(init=folder, data=data, valid=book, steps=1, out=tmp_path / "run")
    loopfold.export(tmp_path / "run", format="plain", out=tmp_path / "plain")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "plain")
    ids = theirs.apply_chat_template(CHATS[0]["messages"])["input_ids"]
    assert (
        ids[0] == 300
        and open_store(tmp_path / "run/tokens").train.tokens[1 : 1 + len(ids)].tolist() == ids
    )
