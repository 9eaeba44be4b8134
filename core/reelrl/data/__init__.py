"""From users' rows to Questions, in a resumable order."""

from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream

__all__ = ["Dataset", "Stream"]
