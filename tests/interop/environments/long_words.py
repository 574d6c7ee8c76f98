"""A taskset for verifiers. It has a harness of its own, since the built-in ones install packages as they start."""

import httpx
import verifiers.v1 as vf

__all__ = ["OneCall", "LongWords"]


class Say(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace):
        return float(len(trace.last_reply) + 100 * self.data.idx)


class LongWords(vf.Taskset[Say]):
    def load(self):
        return [Say(vf.TaskData(prompt=f"Say word {n}."), self.config.task) for n in range(2)]


class OneCall(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        request = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {secret}"}, timeout=60) as client:
            (await client.post(f"{endpoint}/chat/completions", json=request)).raise_for_status()
        return vf.ProgramResult(0, "", "")
