"""Run untrusted commands in a bubblewrap sandbox.

Harbor's Python imports this package too, so it uses only the standard library and `reelrl.errors`. The exception is
`harbor_backend`, which needs Harbor.
"""

from reelrl.envs.sandbox.bubblewrap import SandboxError, SandboxLimits, find_program
from reelrl.envs.sandbox.dockerfile import dockerfile_notes
from reelrl.envs.sandbox.sandbox import CommandResult, Sandbox, TransferError, check_sandbox

HARBOR_IMPORT_PATH = "reelrl.envs.sandbox.harbor_backend:BubblewrapEnvironment"

__all__ = [
    "HARBOR_IMPORT_PATH",
    "CommandResult",
    "Sandbox",
    "SandboxError",
    "SandboxLimits",
    "TransferError",
    "check_sandbox",
    "dockerfile_notes",
    "find_program",
]
