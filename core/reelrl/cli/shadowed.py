"""Warn about settings in a user's YAML file that a launch script's variables override. commands/common.sh runs it."""

import sys
from contextlib import suppress
from pathlib import Path

from reelrl.config.load import settings_in
from reelrl.errors import InputError

VARIABLES = {
    "model.path": "MODEL_PATH",
    "data.train": "TRAIN_INDEX",
    "data.val": "VAL_INDEX",
    "run.project": "PROJECT_NAME",
    "run.experiment": "EXP_NAME",
    "run.dir": "run.dir=...",
    "train.save_freq": "SAVE_FREQ",
    "train.test_freq": "TEST_FREQ",
}

if __name__ == "__main__":
    with suppress(InputError):  # the trainer reports it
        if keys := [key for key in settings_in(Path(sys.argv[1])) if key in VARIABLES]:
            remedy = f"give {', '.join(VARIABLES[key] for key in keys)}"
            print(f"warning: the script replaces {', '.join(keys)} of {sys.argv[1]}; {remedy}", file=sys.stderr)
