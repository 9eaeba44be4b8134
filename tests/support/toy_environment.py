"""A game on OpenEnv's own `create_app`. It runs as `python toy_environment.py PORT SESSIONS`."""

import base64
import io
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from PIL import Image
from pydantic import Field

from toy_tools import wait_at

HANG_UP = "Goodbye for now"


class Move(Action):
    word: str = Field(pattern="^[^0-3]*$")


class Board(Observation):
    message: str = ""
    photo: str | None = None
    screen: list[int]
    screen_shape: list[int]


class Game(Environment):
    """Each of two steps pays for the word's letters. A reset's `trouble` strikes words of odd length.

    With a `fuse` file, a second step kills the server. With a `gate` folder, one step waits there, and earns 100 more.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, trouble=None, fuse=None, gate=None):
        self.seed, self.trouble, self.fuse, self.gate, self.left = seed, trouble, fuse, gate, 2
        return self.board(f"Game {random.randrange(3) if trouble == 'unseeded' else seed % 100}. Say a word.")

    def board(self, message, **outcome):
        pixels = np.random.default_rng([self.seed, self.left]).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        photo = base64.b64encode(file.getvalue()).decode()
        return Board(
            message=message, photo=photo, screen=pixels.flatten().tolist(), screen_shape=[32, 32, 3], **outcome
        )

    def step(self, action):
        if self.fuse and Path(self.fuse).exists() and self.left == 1:
            Path(self.fuse).unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if len(action.word) % 2 and self.trouble == "raises":
            raise KeyError("the board fell over")
        if len(action.word) % 2 and self.trouble == "hangs":
            time.sleep(4)
        self.left -= 1
        reward = sum(map(str.isalpha, action.word)) / 10 + (100 if self.gate and wait_at(self.gate) else 0)
        message = HANG_UP if self.trouble == "hangs up" else "Again <|im_end|>"
        return self.board(message, reward=reward, done=not self.left)


def hanging_up(app):
    """Close a connection right after it has sent HANG_UP, as a proxy does with one that is idle for too long."""

    async def wrapped(scope, receive, send):
        async def forward(message):
            await send(message)
            if HANG_UP in (message.get("text") or ""):
                await send({"type": "websocket.close"})

        await app(scope, receive, forward)

    return wrapped


if __name__ == "__main__":
    app = create_app(Game, Move, Board, max_concurrent_envs=int(sys.argv[2]))
    uvicorn.run(hanging_up(app), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
