"""This plugin runs inside SGLang's own environment, so it imports nothing from reelrl."""

import sys

from reelrl_media import MediaCache
from starlette.middleware import Middleware

# SGLang has no flag for middleware, but its HTTP process imports this package before it starts to serve.
# The last in the list is the innermost, so SGLang checks the API key first.
if http_server := sys.modules.get("sglang.srt.entrypoints.http_server"):
    http_server.app.user_middleware.append(Middleware(MediaCache))
