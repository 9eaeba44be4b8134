"""An agent for Harbor's Python that runs the task's solution, unless the instruction tells it to misbehave."""

import asyncio
import os
import signal
import time

from harbor.agents.nop import NopAgent


class Agent(NopAgent):
    async def run(self, instruction, environment, context):
        await environment.exec("touch /app/done")
        match instruction.split():
            case ["block", mark]:
                await environment.exec(f"setsid sh -c 'sleep 600; : {mark}' >/dev/null 2>&1 &")
                time.sleep(600)
            case ["crash", _]:
                os.kill(os.getpid(), signal.SIGKILL)
            case ["raise", _]:
                raise KeyError("a bug")
            case ["wait", _]:
                await asyncio.sleep(600)
