"""An OpenEnv server. Its game lasts as many turns as its seed, and pays for each character. Usage: SOCKET_FD"""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    message: str


class Left(Observation):
    turns: int


class Countdown(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.turns = seed
        return Left(turns=seed)

    def step(self, action, **_):
        self.turns -= 1
        return Left(turns=self.turns, reward=len(action.message), done=self.turns == 0)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Countdown, Say, Left, max_concurrent_envs=16)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
