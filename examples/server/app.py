"""Serves a build over HTTP. Each worker launches it, and all of them share one copy of its weights.

BUILD=encoder uvicorn app:app --workers 4
curl localhost:8000 -d '{"input_ids": [[1, 2, 3, 4, 5, 6, 7, 8]]}'
"""

import asyncio
import json
import os

import numpy as np

import compilespec

runner = compilespec.launch(os.environ["BUILD"], strict=True)


def answer(body):
    try:
        return 200, runner(**{name: np.array(rows) for name, rows in json.loads(body).items()}).tolist()
    except ValueError as fault:  # A SpecError, such as for a call of the wrong shape, is one too.
        return 400, str(fault)


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    body, has_more = b"", True
    while has_more:
        message = await receive()
        body, has_more = body + message.get("body", b""), message.get("more_body", False)
    status, result = await asyncio.to_thread(answer, body)
    await send(
        {"type": "http.response.start", "status": status, "headers": [("content-type", "application/json")]}
    )
    await send({"type": "http.response.body", "body": json.dumps(result).encode()})
