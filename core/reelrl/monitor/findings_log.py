"""Write each finding to the run's log when it first appears."""

import logging
import re

from reelrl.config import Settings
from reelrl.errors import brief
from reelrl.monitor.findings import diagnose
from reelrl.runs.folder import Metrics, RunFolder

log = logging.getLogger(__name__)


class FindingsLog:
    """A FindingsLog follows a run's metrics. After a resume, it knows from `train.log` what has been said."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._settings, self._metrics = settings, folder.metrics()
        earlier = folder.log.read_text("utf-8", "replace") if folder.log.exists() and self._metrics else ""
        self._logged = set(re.findall(r"^\S+ \S+ finding (\w+): ", earlier, re.MULTILINE))

    def add(self, line: Metrics) -> None:
        """Take a step's metrics, and log the findings that are new."""
        self._metrics.append(line)
        try:
            findings = diagnose(self._settings, self._metrics)
        except Exception as error:  # advice is not worth ending a run for
            log.warning(f"step {line['step']} could not be checked for findings ({brief(error)}); training goes on")
            return
        for finding in findings:
            if finding.id not in self._logged:
                self._logged.add(finding.id)
                log.warning(f"finding {finding.id}: {finding.message}")
