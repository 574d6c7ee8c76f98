"""Runs the code in the file that is named first, with `given` (stdin as JSON) and `chat` defined."""

import http.client
import json
import os
import sys
import textwrap
import time


def chat(messages, path="/v1", **fields):
    """Calls the model without a key, as the plainest agent would, and returns the first choice's message."""
    host, prefix = os.environ["OPENAI_BASE_URL"].removeprefix("http://").removesuffix("/v1").split("/", 1)
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{prefix}{path}/chat/completions", json.dumps({"messages": messages, **fields}))
    reply = json.load(connection.getresponse())
    return reply["choices"][0]["message"] if "choices" in reply else sys.exit(str(reply))


with open(sys.argv[1]) as code:
    names = {"given": json.loads(sys.stdin.read() or "null"), "chat": chat}
    exec(textwrap.dedent(code.read()), {**names, "json": json, "os": os, "sys": sys, "time": time})
