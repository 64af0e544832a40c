"""A model server on loopback that speaks OpenAI's and Anthropic's protocols, and counts what it is asked."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    text: str = ""
    #: Each a name, and its arguments as text.
    calls: list = field(default_factory=list)
    #: How many events of a stream are sent before the connection is closed.
    cut_after: int | None = None
    #: An error that follows those.
    error: dict | None = None
    truncated: bool = False


@dataclass
class Raw:
    status: int
    body: str = "{}"
    headers: dict = field(default_factory=dict)


def pieces(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


def openai(say, is_stream):
    finish = "length" if say.truncated else "tool_calls" if say.calls else "stop"
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    calls = [
        {"id": f"call{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    if not is_stream:
        message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
        return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    deltas = [{"content": piece} for piece in pieces(say.text)]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
            for piece in pieces(call["function"]["arguments"])
        ]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": usage}]
    events = [f"data: {json.dumps(chunk)}" for chunk in chunks] + ["data: [DONE]"]
    return events[: say.cut_after] + [f"data: {json.dumps({'error': say.error})}"] * bool(say.error)


def anthropic(say, is_stream):
    stop = "max_tokens" if say.truncated else "tool_use" if say.calls else "end_turn"
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", say.text)] * bool(say.text)
    blocks += [
        (
            {"type": "tool_use", "id": f"call{n}", "name": name, "input": {}},
            "input_json_delta",
            "partial_json",
            arguments,
        )
        for n, (name, arguments) in enumerate(say.calls)
    ]
    if not is_stream:
        content = [
            {**block, **({"text": text} if key == "text" else {"input": json.loads(text)})}
            for block, _, key, text in blocks
        ]
        return {"content": content, "stop_reason": stop, "usage": {"input_tokens": 11, "output_tokens": 7}}
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 11, "output_tokens": 1}}}]
    for index, (block, kind, key, text) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [
            {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: piece}}
            for piece in pieces(text)
        ]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}}]
    events = [*events, {"type": "message_stop"}][: say.cut_after] + [{"type": "error", "error": say.error}] * bool(
        say.error
    )
    return [f"event: {event['type']}\ndata: {json.dumps(event)}" for event in events]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, request))
        self.server.headers.append(self.headers)
        answer = self.server.respond(self.path, request)
        if isinstance(answer, Say):
            body = (anthropic if self.path == "/v1/messages" else openai)(answer, request.get("stream"))
            is_stream = isinstance(body, list)
            text = "".join(f"{event}\n\n" for event in body) if is_stream else json.dumps(body)
            answer = Raw(200, text, {"content-type": "text/event-stream"} if is_stream else {})
        self.send_response(answer.status)
        for name, value in {"content-type": "application/json", **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.body.encode())

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def script(self, *answers):
        left = list(answers)
        self.respond = lambda *_: left.pop(0)

    def handle_error(self, *_):
        """Clients are killed on purpose."""
