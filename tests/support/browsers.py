"""Headless Chromium, and text that would do harm if a page took it for markup."""

import os

import pytest

from programs import program

MARKUP = '</pre></p><script>document.title="x"</script><img src="http://127.0.0.1:9/a" onerror="alert(1)"><b>bold'


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    os.environ["SE_AVOID_STATS"] = "true"
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    # No name resolves, so that Chromium itself calls nobody either.
    for flag in (
        "headless",
        "no-sandbox",
        "disable-background-networking",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver
