"""The device and the time budget of `make test-gpu`."""

import gc
import signal
import time

import pytest
import torch

NOT_RUN = "not run"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the GPU tests")
    parser.addoption("--deadline", type=float, help="the Unix time after which no GPU test runs")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(autouse=True)
def _fresh_device(monkeypatch):
    """Keep float32 convolutions exact, and free the GPU's memory for the next test."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    gc.collect()
    torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    on_cuda = item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda"
    if on_cuda and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_configure(config):
    if deadline := config.getoption("deadline"):
        config.pluginmanager.register(TimeBudget(deadline))


class TimeBudget:
    """A pytest plugin that stops testing at a deadline, and prints results as they come."""

    def __init__(self, deadline):
        self._deadline = deadline

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if time.time() >= self._deadline:
            pytest.skip(NOT_RUN)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """Interrupt the test that is running at the deadline."""
        signal.signal(signal.SIGALRM, lambda *_: pytest.skip(NOT_RUN))
        signal.setitimer(signal.ITIMER_REAL, max(0.01, self._deadline - time.time()))
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        """Print a failure at once, because a later hang would lose pytest's summary."""
        if report.failed:
            print(f"\n{report.longreprtext}")
        elif report.when == "call":
            print(f" {'in' if report.passed else '(not run) after'} {report.duration:.0f} s", end="")

    def pytest_sessionfinish(self, session):
        """Count the tests that were not reached. A session in which none finished has failed."""
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if count := sum(NOT_RUN in report.longreprtext for report in reporter.stats.get("skipped", [])):
            print(f"\n\n{count} not run in the time budget; raise BUDGET, or choose tests with ARGS='-k NAME'")
            if not reporter.stats.get("passed"):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
