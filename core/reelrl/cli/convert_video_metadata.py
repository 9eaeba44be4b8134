#!/usr/bin/env python3
"""Make this release's video rows usable on this machine: `reelrl data video-metadata`, on the release's own source.

Usage: python3 tools/convert_video_metadata.py [DIR] [--json] [key=value ...]
"""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

NEEDED = ("reelrl", "av", "PIL", "numpy", "pyarrow", "pydantic", "typer", "yaml")


def main() -> None:
    """Run the conversion, switching to the release's .venv if this Python lacks a dependency."""
    root = Path(__file__).absolute().parents[1]
    sys.path.insert(0, str(root / "core"))
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        python = root / ".venv/bin/python"
        if python.exists() and Path(sys.prefix).resolve() != (root / ".venv").resolve():
            os.execv(python, [str(python), *sys.argv])
        message = f"this needs {missing[0]}; unpack the source in {root}, and run there: pip install ."
        print(f"error: {message}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(2)
    from reelrl.cli import main as reelrl

    names_folder = any(Path(argument).is_dir() or argument.endswith("/") for argument in sys.argv[1:])
    sys.argv[1:1] = ["data", "video-metadata", *([] if names_folder else [str(root)])]
    reelrl()


if __name__ == "__main__":
    main()
