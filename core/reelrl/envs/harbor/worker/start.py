"""Start the worker. Harbor's Python runs this file, which loads reelrl without the trainer's other packages."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("reelrl", Path(__file__).parents[3] / "__init__.py")
    assert spec and spec.loader
    sys.modules["reelrl"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["reelrl"])
    sys.path[0] = str(Path.cwd())  # where the user's own agent or sandbox may be

    from reelrl.envs.harbor.worker.supervisor import serve

    serve(int(sys.argv[1]), sys.argv[2])
