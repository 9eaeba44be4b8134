"""`reelrl watch` in headless Chromium, beside a run that is really training."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from browsers import MARKUP
from runs import PROCESSES, lines, train
from samples import noise, noise_video, row, write_rows
from sandboxes import eventually

pytestmark = pytest.mark.slow
GATED_REWARD = """
import pathlib, time
def compute_score(solution_str, extra_info):
    while extra_info["index"] >= 4 and not pathlib.Path(extra_info["gate"]).exists():
        time.sleep(0.05)
    return float("zoom" in solution_str)
"""


@contextmanager
def watching(*runs):
    command = [sys.executable, "-m", "reelrl", "watch", *runs, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def test_it_follows_a_run_filters_its_episodes_and_reloads_a_video_episode(browser, run_arguments, tmp_path):
    def texts(selector):
        return browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())", selector
        )

    def element(selector):
        return browser.find_element("css selector", selector)

    def plotted():
        return browser.execute_script("return document.querySelector('.plot')?.data?.[0].y")

    def fits(width):
        browser.set_window_size(width, 900)
        return eventually(lambda: browser.execute_script("return document.documentElement.scrollWidth <= innerWidth"))

    rows = []
    for n in range(2):
        rows += [row(MARKUP, answer=MARKUP, id=f"{MARKUP}{n}"), row("<image>What?", [noise(96, 64, n)], id=f"i{n}")]
        rows += [row("<video>When?", videos=[noise_video(tmp_path / f"{n}{m}.mp4", 6)], id=f"v{n}{m}") for m in "ab"]
    for index, each in enumerate(rows):
        each["extra_info"] = each.get("extra_info", {}) | {"index": index, "gate": str(tmp_path / "gate")}
    (tmp_path / "gated.py").write_text(GATED_REWARD)
    settings = [f"data.train={write_rows(tmp_path / 'rows.parquet', rows)}", "data.shuffle=false", "train.steps=4"]
    settings += ["rollout.max_turns=2", "tools.describe=false", "tools.unit=thousandths", "rollout.samples=8"]
    settings += [f"reward.function={tmp_path}/gated.py:compute_score", "reward.timeout_s=300"]
    settings += ["compress.activations.method=mask", "compress.activations.drop=0.9"]  # for a finding
    run = tmp_path / "<i>live"
    trainer = PROCESSES.Process(target=train, args=(run_arguments(run.name, *settings, model="qwen3_vl+tools"),))
    trainer.start()
    try:
        assert eventually((run / "metrics.jsonl").exists, 120)
        with watching(run) as url:
            browser.set_window_size(1280, 900)
            browser.get_log("performance")
            browser.get(url)
            assert texts(".state") == ["running"] and texts(".progress")[0].startswith("step 1 of 4, about")
            assert eventually(lambda: len(plotted() or ()) == 1, 30)
            (tmp_path / "gate").touch()
            assert eventually(lambda: texts(".state") == ["finished"], 120)
            assert eventually(lambda: plotted() == [line["reward/mean"] for line in lines(run / "metrics.jsonl")], 30)
            assert {"Tokens in a second", "MFU of the update"} <= set(texts(".charts h3"))
            assert texts(".finding b") == ["sampler_drift"] and texts("nav .run") == [run.name] and fits(390)

            browser.set_window_size(1280, 900)
            element("nav .run").click()
            assert eventually(lambda: len(texts(".row")) == 16) and MARKUP in texts(".question")
            assert not texts(".question *, pre *, .facts *, nav i, main img")
            element("[name=text]").send_keys("WHEN?")
            element("[name=min_step]").send_keys("3")
            element("[name=min_reward]").send_keys("1\n")
            assert eventually(lambda: browser.current_url.endswith("?min_step=3&min_reward=1&text=WHEN%3F"))
            groups = [group for step in (3, 4) for group in lines(run / f"trajectories/train_00000{step}.jsonl")]
            paid = [e for g in groups if g["modality"] == "video" for e in g["episodes"] if e["reward"]["value"]]
            assert eventually(lambda: texts(".match") == ["1"] * len(paid)) and paid and fits(390)

            element(".open").click()
            for _ in ("opened", "reloaded"):
                times = ["0.00 s", "0.50 s", "1.00 s", "1.50 s", "2.00 s", "2.50 s"]
                assert eventually(lambda: texts(".prompt figcaption") == times, 30)  # noqa: B023
                assert len(texts(".sample")) == 8 and texts(".sample img") and texts(".call") and fits(390)
                assert eventually(
                    lambda: browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
                )
                browser.refresh()
            element(".follow").click()
            assert eventually(lambda: texts(".row .open") == ["step 4", "step 2"])
            browser.get(f"{url}/runs/%3Ci%3Elive/train/1/2")
            assert eventually(lambda: texts(".sample figure i"), 30)  # a zoom's box
            browser.get(f"{url}/runs/%3Ci%3Elive/train/1/1")
            assert texts(".question") == [MARKUP] and not texts("h1 *, .question *, b *")

            assert browser.get_log("browser") == []
            events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
            asked = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
            assert all(each.startswith((url, "data:", "chrome:")) for each in asked)
        assert eventually(lambda: element("#offline").is_displayed())
    finally:
        (tmp_path / "gate").touch()
        trainer.join()
