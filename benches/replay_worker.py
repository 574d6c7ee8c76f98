"""A worker for benchmarks, which replays prepared replies in vLLM's format. Usage: replay_worker.py PORT

A request's `user` field is "START PROMPT COMPLETION GAP": a place in a fixed pseudo-text, two token counts, and
the seconds between a stream's events.
"""

import asyncio
import functools
import json
import math
import random
import re
import resource
import struct
import sys
from typing import Any

_random = random.Random(0)
# Log-uniform ids and float32 logprobs take as many digits as a real model's.
IDS = [int(math.exp(_random.uniform(5, 11.9))) for _ in range(330_000)]
LOGPROBS = [struct.unpack("f", struct.pack("f", math.log(1 - _random.random())))[0] for _ in IDS]


def text(start: int, count: int) -> str:
    return "".join(f" {id * 7919 % 65521:x}" for id in IDS[start : start + count])


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def choice(start: int, count: int, key: str, is_last: bool) -> dict[str, Any]:
    entries = [
        {"token": text(at, 1), "logprob": LOGPROBS[at], "bytes": list(text(at, 1).encode()), "top_logprobs": []}
        for at in range(start, start + count)
    ]
    return {
        "index": 0,
        key: {"role": "assistant", "content": text(start, count)},
        "logprobs": {"content": entries},
        "finish_reason": "stop" if is_last else None,
        "token_ids": IDS[start : start + count],
    }


@functools.lru_cache(maxsize=32)
def reply(start: int, prompt: int, completion: int, stream: bool) -> list[bytes]:
    """The writes that make up a response."""
    shared = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion", "created": 1_700_000_000, "model": "replay"}
    prompt_ids, first = {"prompt_token_ids": IDS[start : start + prompt]}, start + prompt
    usage = {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}}
    if not stream:
        return [
            whole(encode({**shared, "choices": [choice(first, completion, "message", True)], **usage, **prompt_ids}))
        ]
    choices = [choice(first + offset, 1, "delta", offset == completion - 1) for offset in range(completion)]
    chunks = [{**shared, "choices": [it], **(prompt_ids if it is choices[0] else {})} for it in choices]
    data = [*map(encode, chunks), encode({**shared, "choices": [], **usage}), b"[DONE]"]
    writes = [b"%x\r\ndata: %s\n\n\r\n" % (len(item) + 8, item) for item in data]
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return [head + writes[0], *writes[1:-1], writes[-1] + b"0\r\n\r\n"]


def whole(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    """The head and the body of a request or a response. A chunked body keeps its framing."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if b"transfer-encoding: chunked" in head:
        return head, await reader.readuntil(b"\r\n0\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head)
    return head, await reader.readexactly(int(length[1]) if length else 0)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            _, body = await read_message(reader)
            asked = re.search(rb'"user":\s*"(\d+) (\d+) (\d+) ([\d.]+)"', body)
            if not asked:
                writer.write(whole(encode({"data": [{"id": "replay", "owned_by": "vllm"}]})))
                continue
            stream = re.search(rb'"stream":\s*true', body) is not None
            for data in reply(int(asked[1]), int(asked[2]), int(asked[3]), stream):
                writer.write(data)
                await asyncio.sleep(float(asked[4]))
    except (EOFError, ConnectionError):
        writer.close()


def allow_many_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))


async def main() -> None:
    allow_many_files()
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=2048)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
