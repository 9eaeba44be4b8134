"""Generate docs/settings.md from the schema."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from reelrl.config.load import FIELDS, MAX_NESTING
from reelrl.config.schema import OPERATIONAL

INTRO = f"""\
# Settings

<!-- Generated from core/reelrl/config/schema.py by `make payload`. -->

Defaults come first, then YAML files in order, then `key=value` arguments. `reelrl train --dry-run` prints the result.

```sh
reelrl train commands/base.yaml mine.yaml train.lr=1e-5 'data.weights={{shapes/image: 1, shapes/video: 3}}'
```

- Dots are nesting: `train.lr: 1e-5` in a file is the same as `lr: 1e-5` under `train:`. JSON files work too.
- `null` or an empty value unsets a setting. Later layers add to `data.weights` and `reward.routes`; `{{}}` clears them.
- Relative paths start at the current folder.
- An unknown key, a key given twice in one mapping, and nesting past {MAX_NESTING} levels are errors.
- A tick under *resume* means that the setting may change when a run [resumes](runs.md#resuming).
"""


def reference() -> str:
    """Return the Markdown reference, with one table for each section of the settings."""
    lines = [INTRO]
    for section, fields in groupby(FIELDS.items(), key=lambda item: item[0].split(".")[0]):
        lines += [f"## {section}\n", "| setting | default | resume | meaning |", "|---|---|---|---|"]
        for key, info in fields:
            meaning = info.description or ""
            if get_origin(info.annotation) is Literal:
                meaning += " One of " + ", ".join(f"`{choice}`" for choice in get_args(info.annotation)) + "."
            tick = "✓" if OPERATIONAL in info.metadata else ""
            lines.append(f"| `{key}` | `{json.dumps(info.default)}` | {tick} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
