"""Stands in for the Python package rLLM, which PyPI does not have. It has only what the tests' flows use."""

import functools


class Flow:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, task, config):
        raise RuntimeError("an async flow is awaited through `arun`")

    async def arun(self, task, config):
        return await self.__wrapped__(task, config)


class Evaluator:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, task, episode):
        return self.__wrapped__(task, episode)


rollout, evaluator = Flow, Evaluator
