import io
import json
from itertools import compress
from unittest import mock

import pandas
import pytest
import tokenizers
import transformers

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from loopfold.data.text.store import open_store
from loopfold.data.text.windows import inputs_of, windows_to_learn
from loopfold.language import generate
from tests.support import write_jsonl

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n<turn>{{ m.role }}\n"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SMALL = {"layout": "1", "width": 32, "context": 32, "batch_size": 8, "vocab_size": 300}


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


@pytest.fixture
def instruct(trained, tmp_path):
    """A model whose tokenizer files are as transformers has them."""
    backend = tokenizers.Tokenizer.from_file(str(trained / "tokenizer.json"))
    backend.add_special_tokens(["<turn>", "<over>"])
    model = loopfold.LanguageModel(
        loopfold.ModelConfig(layout="1", width=16, vocab_size=302, context=99)
    )
    model.tokenizer_json = backend.to_str()
    loopfold.save(model, folder := tmp_path / "instruct")
    tokens = {"bos_token": "<|endoftext|>", "eos_token": {"content": "<over>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def learnt_texts(folder, context):
    store = open_store(folder)
    decode = tokenizers.Tokenizer.from_str(store.tokenizer.to_json()).decode
    rows = next(windows_to_learn(store.valid, context).in_order(999))
    texts = (compress(row[1:].tolist(), row[1:] >= 0) for row in rows)
    return [decode(list(text), skip_special_tokens=False) for text in texts], rows


@pytest.mark.parametrize("context", [5, 200])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_only_the_answers_and_their_ends_are_learnt(suffix, context, instruct, book, tmp_path):
    records = [
        {"messages": turns("a <over> b", " a ", "assistant", "Zoë")},
        {"messages": turns("?", "x")},
    ]
    data = tmp_path / f"chats.{suffix}"
    write_jsonl(data, records) if suffix == "jsonl" else pandas.DataFrame(records).to_parquet(data)
    loopfold.prepare(data=book, valid=data, tokenizer=str(instruct), out=tmp_path / "tokens")
    texts, rows = learnt_texts(tmp_path / "tokens", context)
    assert "".join(texts) == "a<over>Zoë<over>x<over>" or context == 5
    assert sum(text.count("<over>") for text in texts) == 3 and all(texts)
    assert context == 5 or (inputs_of(rows) == 301).sum() == 6  # the user's <over> stays text


def test_a_pair_needs_no_template_and_conversations_are_held_out_whole(tmp_path):
    records = [{"Prompt": f"{n} + 1 = ", "completion": n + 1} for n in range(200)]
    loopfold.prepare(
        data=write_jsonl(tmp_path / "a.jsonl", records), tokenizer="bytes", out=tmp_path / "tokens"
    )
    texts, rows = learnt_texts(tmp_path / "tokens", 20)
    assert (
        texts[-1] == "200<|endoftext|>" and bytes(inputs_of(rows[0])[3:10].tolist()) == b" + 1 = "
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
