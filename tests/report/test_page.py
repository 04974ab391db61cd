import json
import shlex
import shutil
from html.parser import HTMLParser

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from loopfold.language.objective import NextToken
from loopfold.nn.stage import Trace
from loopfold.report.text import shareable_command
from tests.support import TINY

HOSTILE = (
    '</b></blockquote><script>document.title = "run"</script><img src=x onerror=f()> $\\x$ &lt;'
)
CAPTIONS = {"Loss against time", "Loss against tokens", "Loss against MACs", "State norm by visit"}
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text("utf-8"))
        self.images = {tag["alt"]: tag["src"] for name, tag in self.tags if name == "img"}

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def stored(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def hostile(tmp_path, monkeypatch):
    """A study in which the user's path and the model's words are markup."""
    monkeypatch.setattr(NextToken, "samples", lambda self: [(HOSTILE, HOSTILE + "\0" + "w" * 300)])
    data = tmp_path / "a&amp;b 'c'.txt"
    data.write_text(HOSTILE * 40, "utf-8")
    options = {"width": 16, "context": 16, "steps": 2, "seeds": 1, "tokenizer": "bytes"}
    loopfold.compare(["1", "1-1x2e/2-1"], data=data, out=tmp_path / "study", **options)
    return tmp_path / "study"


def test_a_run_writes_a_whole_page_that_needs_no_other_file(trained):
    page = Page(trained)
    experts = {f"{kind} experts, stage 2" for kind in ("Feed-forward", "Value", "Output")}
    assert page.images.keys() == CAPTIONS | experts | {"Held-out score", "Quality against loops"}
    assert all(source.startswith("data:image/svg+xml") for source in page.images.values())
    assert not any("href" in tag or name == "script" for name, tag in page.tags)
    assert "pool by 2" in page.text
    assert all(
        prompt + text in page.text for prompt, text in stored(trained, "probe.json")["samples"]
    )


def test_encoders_get_one_too(encoder, classifier):
    assert Page(encoder).images.keys() >= CAPTIONS <= Page(classifier).images.keys()
    assert "loopfold finetune" in Page(classifier).text


def test_what_it_plots_is_what_the_model_does(trained):
    probe, model = stored(trained, "probe.json"), loopfold.load(trained)
    assert [count for count, _ in probe["by_loops"]] == [1, 2, 3, 4]
    for count, score in probe["by_loops"]:
        assert score == pytest.approx(
            loopfold.evaluate(trained, loops=count)["bits_per_byte"], 1e-4
        )

    last = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    shape = {name: TINY[name] for name in ("width", "context", "experts")}
    plan = loopfold.plan(TINY["layout"], vocab_size=model.config.vocab_size, **shape)
    assert last["macs"] == 3 * last["tokens"] * plan["macs_per_token"]

    trace, tokens = (
        Trace(),
        torch.from_file(str(trained / "tokens/tokens.bin"), size=128, dtype=torch.uint16),
    )
    model(tokens.long().view(4, 32), trace=trace)
    norms = [float(visit.state.detach().square().mean().sqrt()) for visit in trace.visits]
    assert probe["state_norms"] == pytest.approx(norms, rel=0.2)
    loads = [use["load"] for use in probe["expert_use"] if use["router"] == "feed_forward"]
    assert [sum(load) for load in loads] == pytest.approx([TINY["experts"]] * 2, 0.01)


def test_its_command_reproduces_the_run(trained, tmp_path):
    command = stored(trained, "run.json")["command"]
    assert shareable_command(command) in Page(trained).text
    assert main([*shlex.split(command)[1:], "--out", str(tmp_path / "again")]) == 0
    weights = [folder / "model.safetensors" for folder in (trained, tmp_path / "again")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_report_writes_the_same_page_again(copy, trained):
    (copy / "report.html").unlink()
    assert main(["report", str(copy)]) == 0
    assert (copy / "report.html").read_bytes() == (trained / "report.html").read_bytes()


def test_a_killed_run_has_a_page_and_tensorboard_follows_its_resume(book, tmp_path, fail_at_step):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = TINY | {"data": book, "out": tmp_path, "steps": 6, "save_every": 3, "log_every": 1}
    with fail_at_step(5):
        loopfold.train_lm(**options, tensorboard=True)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    loopfold.write_report(tmp_path)
    assert (
        "has not finished" in Page(tmp_path).text and "Loss against time" in Page(tmp_path).images
    )

    loopfold.train_lm(**options, tensorboard=True)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx([e["loss"] for e in lines if "loss" in e])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "{}\nnonsense\n{}\n", "line 2 is damaged"),
        ("metrics.jsonl", '{"seconds": 1, "loss": "low"}\n', "records .* are damaged"),
        ("probe.json", '{"format_version": 1, "samples": 3}', "records .* are damaged"),
        ("probe.json", '{"format_version": 2}', "upgrade loopfold"),
        ("run.json", None, "has no run.json"),
    ],
)
def test_damaged_records_are_named_and_the_old_page_is_kept(name, text, message, copy, trained):
    (copy / name).write_text(text) if text else (copy / name).unlink()
    with pytest.raises(LoopfoldError, match=message):
        loopfold.write_report(copy)
    assert Page(copy).text == Page(trained).text


def test_text_stays_text(hostile):
    for folder in (hostile, hostile / "runs/1/seed-0"):
        page = Page(folder)
        assert HOSTILE * 2 + "\ufffd" in page.text and "script" not in dict(page.tags)
    assert "a&amp;b" in Page(hostile).text


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on the path")
def test_in_a_browser_it_opens_offline_and_fits_wide_and_narrow(hostile, trained):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=BROWSER) as browser:
        page, events = browser.new_page(offline=True), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        for folder in (hostile, trained):
            page.goto((folder / "report.html").as_uri())
            assert [event for event in events if not event.startswith(("data:", "file:"))] == []
            assert page.title() != "run"
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                sizes = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.width])")
                assert len(sizes) > 5 and all(own and shown >= 300 for own, shown in sizes)
