from dataclasses import asdict

import pytest

from tests.doctor.browser import inspect
from tests.doctor.records import noisy, save
from tim_plugin.cli import main
from tim_plugin.data.diagnoses import LiveDiagnosis, Location, Part

MARKUP = ["<script>document.title=1</script>", '"><img src=x>', "</div><h1>", "{{7*7}}", "&amp;"]
INSPECTOR = """{
  first: page.body.firstElementChild.textContent,
  third: page.body.children[2].id,
  split: all('#split td').map(cell => cell.textContent.trim()),
  meters: all('#split i, #layers i').map(bar => bar.getBoundingClientRect().width),
  headings: all('h1, h3').map(each => each.textContent),
  foreign: all('script, img, link, [src], [href]').length,
  bars: all('svg').map(chart => [...chart.querySelectorAll('rect')].map(bar => bar.getBoundingClientRect().height)),
  tokens: [...page.querySelector('.tokens').children].map(t => [t.textContent, getComputedStyle(t).backgroundColor]),
  overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
}"""


@pytest.fixture
def capture(tmp_path):
    records = noisy(step=1) + noisy(step=2, seed=1, token_ids=[index % 5 for index in range(27)])
    records[-1]["rollout_log_probs"][15:], records[-1]["trainer_log_probs"][15:] = [0] * 12, [-2] * 12
    parts = [Part(MARKUP[0], 0.3, MARKUP[1], 0.1), Part("kernels", 0.1, "+tim=exact", 0)]
    location = Location(MARKUP[2], 3, "prefill", 0.1, 0.01, {"layer 0": 0.25, "layer 1": 4})
    records[0]["diagnosis"] = asdict(LiveDiagnosis(2, 0.4, [], parts, location, {MARKUP[0]: ("1", "2", "1")}))
    return save(tmp_path / "<b>\x1b[2J.jsonl", records)


def test_the_summary_gives_the_verdict_first_and_no_escape_codes(capture, capsys):
    assert main(["doctor", str(capture)]) == 1
    output = capsys.readouterr().out
    assert output.startswith("Mismatch. Likeliest cause: filler_log_probs.\n\n1. filler_log_probs: in the engine, ")
    assert "Fix: " in output and "16 trajectories, 384 sampled tokens" in output and "\x1b" not in output


def test_an_error_of_our_own_is_not_taken_for_a_finding(capture, capsys, monkeypatch):
    monkeypatch.setattr("tim_plugin.cli.doctor.diagnose", lambda *_: 1 / 0)
    assert main(["doctor", str(capture), "--json"]) == 3
    output = capsys.readouterr()
    assert not output.out and "ZeroDivisionError" in output.err and "a bug in tim-plugin" in output.err


def test_the_report_never_overwrites_the_capture(capture, tim):
    assert "would overwrite the capture" in tim("doctor", capture, "--html", capture)[1]


@pytest.mark.slow  # so that `make test` needs no browser
def test_the_page_in_chromium(capture, tmp_path, tim):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({word: index for index, word in enumerate(MARKUP)}, unk_token=MARKUP[0])
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(tmp_path / "tokenizer")
    assert tim("doctor", capture, "--html", tmp_path / "report.html", "--tokenizer", tmp_path / "tokenizer")[0] == 1
    page = inspect(tmp_path / "report.html", INSPECTOR)

    assert page["first"] == "Mismatch. Likeliest cause: filler_log_probs."
    assert page["third"] == "split" and page["split"][:5] == [MARKUP[0], "75%", "3.0e-01", MARKUP[1], "1.0e-01"]
    large, small, sound, differing = page["meters"]
    assert (large / small, differing / sound) == pytest.approx((3, 4), rel=0.02)
    assert {"Over steps", "By position", "By probability", "Beside reference values"} < set(page["headings"])
    assert "Loss contributions by the sign of the advantage" in page["headings"]
    assert (page["foreign"], page["overflow"]) == (0, False)
    steps, positions, *_ = page["bars"]
    assert len(steps) == 2 and min(steps) > 0 and positions[-1] > 2 * positions[0]
    texts, colours = zip(*page["tokens"], strict=True)
    assert list(texts) == [MARKUP[index % 5] for index in range(27)]
    assert [colour == colours[-1] for colour in colours] == [False] * 15 + [True] * 12
