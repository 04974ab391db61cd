import io
from unittest import mock

import pandas
import pytest
import tokenizers
import torch
import transformers

import loopfold
from loopfold import LoopfoldError
from loopfold.chat_template import ChatTemplate
from loopfold.cli.main import main
from loopfold.config.sampling import Sampling
from loopfold.data.text.store import open_store
from loopfold.decoding.generation import continue_rows
from loopfold.language import generate
from tests.language.chats import TEMPLATE, learnt_texts, make_instruct, turns
from tests.support import write_jsonl

SMALL = {"layout": "1", "width": 32, "context": 32, "batch_size": 8, "vocab_size": 300}


@pytest.fixture
def instruct(trained, tmp_path):
    return make_instruct(trained, tmp_path / "instruct")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_only_the_answers_and_their_ends_are_learnt(suffix, instruct, book, tmp_path):
    records = [
        {"messages": turns("a <over> b", " a ", "assistant", "Zoë")},
        {"messages": turns("?", "x")},
    ]
    data = tmp_path / f"chats.{suffix}"
    write_jsonl(data, records) if suffix == "jsonl" else pandas.DataFrame(records).to_parquet(data)
    loopfold.prepare(data=book, valid=data, tokenizer=str(instruct), out=tmp_path / "tokens")
    found = learnt_texts(tmp_path / "tokens")
    assert [answers for _, answers in found] == ["a<over>Zoë<over>", "x<over>"]
    assert found[0][0].count("<over>") == 4  # the user's <over> stays text


def test_a_pair_needs_no_template_and_conversations_are_held_out_whole(tmp_path):
    records = [{"Prompt": f"{n} + 1 = ", "completion": n + 1} for n in range(200)]
    loopfold.prepare(
        data=write_jsonl(tmp_path / "a.jsonl", records), tokenizer="bytes", out=tmp_path / "tokens"
    )
    assert learnt_texts(tmp_path / "tokens")[-1] == (
        "199 + 1 = 200<|endoftext|>",
        "200<|endoftext|>",
    )
    assert open_store(tmp_path / "tokens").valid.bytes_per_token == 1
    assert not (tmp_path / "tokens/chat_template.json").exists()


def test_a_new_model_learns_to_chat(tmp_path, capsys, monkeypatch):
    records = [{"messages": turns(q, a)} for q, a in [("up", "down"), ("in", "out")] * 60]
    data, out = write_jsonl(tmp_path / "chats.jsonl", records), tmp_path / "run"
    result = loopfold.train_lm(data=data, out=out, steps=70, learning_rate=0.02, **SMALL)
    assert loopfold.evaluate(out)["bits_per_byte"] == pytest.approx(
        result["bits_per_byte"], rel=1e-3
    )
    assert loopfold.generate(out, ["up", "in"], chat=True, temperature=0)["texts"] == [
        "down",
        "out",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("in\n\nup\n"))
    assert main(["generate", str(out), "--chat", "--temperature=0"]) == 0
    assert capsys.readouterr().out == "out\ndown\n"
    main(["generate", str(out), "--prompt=up", "--max-new-tokens=1"])
    assert "add --chat" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["transformers", "plain"])
def test_the_template_survives_and_gives_the_prompt_of_transformers(form, instruct, book, tmp_path):
    loopfold.train_lm(
        init=instruct, layout="1x2", data=book, steps=1, context=8, out=tmp_path / "run"
    )
    loopfold.save(loopfold.load(tmp_path / "run"), tmp_path / "saved")
    loopfold.export(tmp_path / "saved", format=form, out=tmp_path / "exported")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "exported")
    assert theirs.chat_template == TEMPLATE
    messages = [{"role": "system", "content": "Be brief."}, *turns("Why?")]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with mock.patch.object(generate, "continue_texts", return_value=[""]) as called:
        loopfold.generate(tmp_path / "exported", "Why?", chat=True, system="Be brief.")
    assert called.call_args.args[2] == [expected] and 301 in called.call_args.args[3].stop_tokens


def test_a_long_conversation_loses_its_oldest_turns_and_keeps_its_system_message(
    instruct, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"ask {n}\n" for n in range(9))))
    with mock.patch.object(generate, "continue_texts", return_value=["so"]) as called:
        loopfold.generate(instruct, chat=True, system="Be brief.")
    (ids,) = called.call_args.args[2]
    text = tokenizers.Tokenizer.from_file(str(instruct / "tokenizer.json")).decode(ids)
    assert text.startswith("system\nBe brief.\nuser\nask ") and len(ids) <= 99 - 99 // 4
    assert "ask 8" in text and "ask 0" not in text
    with pytest.raises(LoopfoldError, match="the model reads only 99; shorten"):
        loopfold.generate(instruct, "why " * 99, chat=True, system="Be brief.")


def test_an_answer_that_fills_the_context_still_reads_its_prompt():
    model = loopfold.LanguageModel(
        loopfold.ModelConfig(layout="1", width=16, vocab_size=50, context=12, init="gpt2")
    )
    prompt, greedy = [1, 2, 3, 4], Sampling(max_new_tokens=12, temperature=0)
    (new,) = continue_rows(model, [prompt], greedy, keeps_prompt=True)
    again = model.generate(torch.tensor([prompt + new[5:9]]), 3)
    assert new[9:] == again[0, -3:].tolist()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ ('a' * 10**6) | replace('a', 'b' * 10**6) }}",
        "{% set n = namespace(s='ab') %}"
        "{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for _ in range(99999) %}{{ 'a' * 10**6 }}{% endfor %}",
    ],
)
def test_a_template_is_refused_past_its_limits(source, monkeypatch):
    monkeypatch.setattr("loopfold.template_sandbox.MAX_SECONDS", 0.1)
    with pytest.raises(LoopfoldError, match=r"template failed: it (ran for over|would build)"):
        ChatTemplate(source).render(turns("a"), True)


def test_chat_needs_a_template_and_that_runs_in_a_sandbox(trained, instruct):
    with pytest.raises(LoopfoldError, match="has no chat template"):
        loopfold.generate(trained, "Why?", chat=True)
    (instruct / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(LoopfoldError, match=r"template failed: .*unsafe"):
        loopfold.generate(instruct, "Why?", chat=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("a")}, "line 2 has no answer"),
        ({"messages": turns("a", " ")}, "line 2 has no answer"),
        ({"prompt": "a"}, "line 2 has no answer"),
        ({"prompt": "", "completion": "b"}, "line 2 has an empty prompt"),
        (
            {"messages": [{"role": "robot", "content": "a"}]},
            "line 2, message 1 has the unknown role",
        ),
        ({"messages": ["a"]}, "line 2, message 1 must have a 'role'"),
        ({"messages": turns("a", None)}, "line 2, message 2 holds None"),
        ({"messages": "a"}, "line 2: 'messages' must be a list"),
    ],
)
def test_a_bad_record_names_its_line(record, message, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns("a", "b")}, record])
    with pytest.raises(LoopfoldError, match=message):
        loopfold.prepare(data=data, out=tmp_path / "tokens")
