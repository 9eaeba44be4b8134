"""The report, in headless Chromium."""

import json

import pytest

from browsers import MARKUP
from made_up_runs import made_up
from reelrl.runs.folder import RunFolder
from releases import reelrl
from runs import train
from samples import noise, noise_video, row, write_rows

pytestmark = pytest.mark.slow


def opened(browser, path, width):
    """The page, once it has loaded without an error, a request or a sideways scroll bar."""
    browser.set_window_size(width, 900)
    browser.get_log("performance")
    browser.get(path.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith(("data:", "chrome:"))} == {path.as_uri()}
    assert browser.get_log("browser") == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
    return lambda selector: browser.find_elements("css selector", selector)


@pytest.mark.parametrize("width", [1280, 390])
def test_real_runs_are_shown_with_their_media_and_markup_stays_text(browser, run_arguments, tmp_path, width):
    (tmp_path / "bad.mp4").write_bytes(b"no video" * 99)
    rows = [row(MARKUP, answer=MARKUP, source=MARKUP, id="a"), row("<video>?", videos=[tmp_path / "bad.mp4"], id="b")]
    rows += [row(f"<image>{i}", [noise(96, 64, i)], id=f"i{i}") for i in range(6)]
    rows += [row(f"<video>{i}", videos=[noise_video(tmp_path / f"{i}.mp4", 6)], id=f"v{i}") for i in range(8)]
    data = [f"data.{split}={write_rows(tmp_path / 'rows.parquet', rows)}" for split in ("train", "val")]
    tools = ["rollout.max_turns=2", "tools.describe=false", "tools.unit=thousandths", "eval.temperature=1"]
    for name, rate in (("control", "1e-3"), ("<i>arm", "1e-2")):
        train(run_arguments(name, *data, *tools, f"train.lr={rate}", model="qwen3_vl+tools"))
    reelrl("report", tmp_path / "control", tmp_path / "<i>arm", "--out", page := tmp_path / "report.html")

    find = opened(browser, page, width)
    assert browser.title.endswith("control, <i>arm") and not find("script, .question *, .legend i")
    assert MARKUP in [element.text for element in find(".question")]
    assert len(find(".card")) == 15 and len(find(".reply")) == 45 and len(find("svg")) >= 7
    assert find(".card.image .reply figure i") and find(".card.video .reply img")  # a zoom's box, and a clip's frames
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    assert "bad.mp4" in find("table.prose")[-1].get_attribute("textContent")
    find("#video")[0].click()
    assert [card.is_displayed() for card in find(".card")].count(True) == 8


def test_a_long_run_that_is_still_going_gives_a_small_page(browser, tmp_path):
    scores = {step: [step / 1000] * 50 for step in range(0, 1001, 10)}
    made_up(
        tmp_path / "run", scores, "train.steps=2000", status="running", each_step=lambda step: {"entropy": 1 / step}
    )
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 1001, "lo')
    with RunFolder(tmp_path / "run").locked():
        reelrl("report", tmp_path / "run", "--out", page := tmp_path / "report.html")
    assert "still running at step 1000 of 2000" in opened(browser, page, 1280)("table")[0].text
    assert page.stat().st_size < 50_000
