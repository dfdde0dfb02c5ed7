"""mlx-lm's BatchGenerator with next to nothing around it: `bare FOLDER PORT`.

A connection carries one request as a line of JSON, and gets a line for each token.
"""

import json
import select
import socket
import sys
from dataclasses import dataclass
from typing import Any

from mlx_lm import load
from mlx_lm.generate import BatchGenerator

from benchmarks.peers.calls import HOST


@dataclass
class Stream:
    connection: socket.socket
    detokenizer: Any
    prompt_tokens: int
    completion_tokens: int = 0

    def publish(self, token: int, *, last: bool) -> None:
        self.completion_tokens += 1
        self.detokenizer.add_token(token)
        if last:
            self.detokenizer.finalize()
        event = {
            "choices": [{"delta": {"content": self.detokenizer.last_segment}}],
            "usage": {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
            },
        }
        self.connection.sendall(json.dumps(event).encode() + b"\n")


def serve(folder: str, port: int) -> None:
    model, tokenizer = load(folder)
    generator = BatchGenerator(model)
    listener = socket.create_server((HOST, port))
    unread: list[socket.socket] = []
    streams: dict[int, Stream] = {}

    def admit(connection: socket.socket) -> None:
        with connection.makefile("rb") as lines:
            line = lines.readline()
        if not line:
            connection.close()
            return
        request = json.loads(line)
        prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
        (uid,) = generator.insert([prompt], [request["max_tokens"]])
        streams[uid] = Stream(connection, tokenizer.detokenizer, len(prompt))

    while True:
        while readable := select.select([listener, *unread], [], [], 0 if streams else None)[0]:
            for ready in readable:
                if ready is listener:
                    connection, _ = listener.accept()
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    unread.append(connection)
                else:
                    unread.remove(ready)
                    admit(ready)
        for response in generator.next()[1]:
            last = response.finish_reason is not None
            streams[response.uid].publish(response.token, last=last)
            if last:
                streams.pop(response.uid).connection.close()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
