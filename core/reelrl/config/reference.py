"""Generate docs/settings.md from the schema."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from reelrl.config.load import FIELDS
from reelrl.config.schema import OPERATIONAL
from reelrl.files import MAX_NESTING

INTRO = f"""\
# Settings

<!-- Generated from core/reelrl/config/schema/ by `make payload`. -->

Defaults come first, then YAML files in order, then `key=value` arguments. `reelrl train --dry-run` prints the result.

```sh
reelrl train commands/base.yaml mine.yaml train.lr=1e-5 'data.weights={{shapes/image: 1, shapes/video: 3}}'
```

- Dots are nesting: `train.lr: 1e-5` in a file is the same as `lr: 1e-5` under `train:`. JSON files work too.
- Values are read as typed: the name `1.10` stays `1.10`, and the seed `010` is ten. Only in `env.reset`,
  `env.val_reset` and the `*kwargs`, which have no schema, does YAML decide what is a number or a boolean.
- `null` or an empty value unsets a setting. One that can be `null` becomes `null`, and any other gets its default.
- Later layers add to `data.weights` and `reward.routes`. An empty value removes one entry, and `{{}}` clears them all.
- Relative paths start at the current folder. In a file, paths and the run's names may hold environment variables, as
  `$NAME` in capitals, `${{NAME}}` or `${{oc.env:NAME}}`. One that is not set is an error, and `$$` is a dollar sign.
  The `config.yaml` in a run's folder holds the values that were used, and is not expanded again.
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
