"""What soak.py sends, and how it knows that an answer ended exactly once."""

import json
import re
from typing import NamedTuple

QUESTION = "What is the capital of France?"
# Of each dialect's stream: the event that ends a good reply, and the one that ends a failed one.
STREAM_ENDINGS = {
    "/v1/completions": (r"^\[DONE\]$", r'^\{"error"'),
    "/v1/chat/completions": (r"^\[DONE\]$", r'^\{"error"'),
    "/v1/responses": (r'"type":"response\.(completed|incomplete)"', r'"type":"response\.failed"'),
    "/v1/messages": (r'"type":"message_stop"', r'^\{"type":"error"'),
    "/": (r'"generated_text":"', r'^\{"error"'),
    "/api/extra/generate/stream": (r'"finish_reason":"(stop|length)"', r'"finish_reason":"error"'),
}
WEIGHTS = {
    **{"short": 48, "long prompt": 4, "long reply": 2, "choices": 6, "grammar": 8, "adapter": 8},
    **{"invalid": 12, "dropped stream": 8, "dropped plain": 4},
}


class Request(NamedTuple):
    kind: str
    path: str
    body: dict | bytes
    expected: str = ""  # a pattern for a finished plain reply


def draw(random):
    [kind] = random.choices(list(WEIGHTS), list(WEIGHTS.values()))
    path, stream = random.choice(list(STREAM_ENDINGS)), random.random() < 0.5
    chat, text = "/v1/chat/completions", "/v1/completions"
    match kind:
        case "short":
            return Request(kind, path, _body(path, QUESTION, random.randint(1, 12), stream))
        case "long prompt":
            first = random.randrange(900)
            prompt = ", ".join(map(str, range(first, first + random.randint(30, 100))))
            return Request(kind, path, _body(path, prompt, 4, stream))
        case "long reply":
            return Request(kind, text, _body(text, "1, 2,", 100, stream) | {"ignore_eos": True})
        case "choices":
            more = {"n": 4, "temperature": 1, "logprobs": True, "top_logprobs": 3}
            return Request(kind, chat, _body(chat, "Pick a colour.", 4, stream) | more)
        case "grammar":  # never the same twice, so that a cache without a bound would show
            word = f"x{random.randrange(10**6)}"
            more = random.choice([{"regex_pattern": word}, {"json_schema": {"enum": [word]}}])
            return Request(kind, chat, _body(chat, "Hello", 20, stream) | more, word)
        case "adapter":
            name, reply = random.choice([("pirate", r'"Arr! The'), ("polite", r"Paris\. Thank")])
            return Request(kind, chat, _body(chat, QUESTION, 20, stream) | {"model": name}, reply)
        case "invalid":
            overlong = _body(text, "far too long " * 1000, 4, stream)
            return random.choice(
                [
                    Request(kind, path, b'{"prompt": '),
                    Request(kind, path, b"[]"),
                    Request(kind, text, overlong),
                    Request(kind, text, _body(text, [5, 10**6], 4, stream)),
                    Request(kind, chat, _body(chat, "Hello", 4, False) | {"regex_pattern": "("}),
                ]
            )
    if kind == "dropped plain":
        return Request(kind, text, _body(text, "1, 2,", 10**6, False) | {"ignore_eos": True})
    return Request(kind, path, _body(path, "Count to 90.", 400, True))


def _body(path, prompt, tokens, stream):
    common = {"temperature": 0, "stream": stream}
    match path:
        case "/v1/completions":
            return common | {"prompt": prompt, "max_tokens": tokens}
        case "/v1/responses":
            return common | {"input": prompt, "max_output_tokens": tokens, "store": False}
        case "/":
            return {"inputs": prompt, "parameters": {"max_new_tokens": tokens}, "stream": stream}
        case "/api/extra/generate/stream":
            return {"prompt": prompt, "max_length": tokens}
    return common | {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}


def ending_of(request, response, text):
    """Raises ValueError if the answer is no proper one to this request."""
    status, is_invalid = response.status_code, request.kind == "invalid"
    if response.headers["content-type"].startswith("text/event-stream") and not is_invalid:
        return _stream_ending(request.path, text)
    reply = json.loads(text)
    if status == 200 and not is_invalid and re.search(request.expected, text):
        return "finished"
    if status in (400, 422) and is_invalid and "error" in reply:
        return "refused"
    if status == 429 and "retry-after" in response.headers and "error" in reply:
        return "queue full"
    if status in (424, 503) and "error" in reply:
        return "failed"
    raise ValueError(f"{status}: {text[:300]}")


def _stream_ending(path, text):
    events = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    endings = [
        (place, name)
        for place, event in enumerate(events, 1)
        for name, pattern in zip(("finished", "failed"), STREAM_ENDINGS[path], strict=True)
        if re.search(pattern, event)
    ]
    if [place for place, _ in endings] != [len(events)]:
        raise ValueError(f"Endings {endings} among {len(events)} events: {text[-300:]}")
    return endings[0][1]
