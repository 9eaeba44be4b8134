"""What a run leaves behind."""

from reelrl.evidence.run_folder import Metrics, RunFolder

__all__ = ["Metrics", "RunFolder"]
