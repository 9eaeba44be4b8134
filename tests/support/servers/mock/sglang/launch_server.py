"""The mock server, started as the trainer starts SGLang."""

import argparse
import threading

from mock_servers import MockSglang

parser = argparse.ArgumentParser()
parser.add_argument("--model-path")
parser.add_argument("--port", type=int)
options, _ = parser.parse_known_args()
with MockSglang(options.model_path, options.port):
    threading.Event().wait()
