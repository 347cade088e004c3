"""What must hold in every dialect: the sandbox, no fetching, names as names, and clean logs."""

import json
import socket

import pytest

from tests.endpoints.support import ADMIN_KEY, API_KEY, TINY_CHAT, http_client, user
from tests.server import wait_until

TOKEN = "marker-token-c40b"


def chats(content):
    """A body for each route that renders a template."""
    messages = [user(content)]
    lorax = {"apply_chat_template": True, "max_new_tokens": 1, "api_token": TOKEN}
    return {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": messages},
        "/v1/token/encode": {"text": messages},
        "/generate": {"inputs": json.dumps(messages), "parameters": lorax},
    }


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{ ''.__class__.__mro__ }}", "is unsafe"), ("{{ 'a' * 10**12 }}", "8000000 characters")],
)
def test_every_route_renders_in_the_sandbox(server, source, cause):
    # A server's own template has no name to switch back by, so a copy stands in for it.
    own = server.request("/tokenizer_info")["chat_template"]
    (server.folder / "templates").mkdir(exist_ok=True)
    path = server.folder / "templates" / "from_tokenizer_config.jinja"
    with http_client(server, ADMIN_KEY) as http:

        def switch(source):
            path.write_text(source, "utf-8")
            http.post("/v1/template/switch", json={"name": path.stem}).raise_for_status()
            path.unlink()

        try:
            switch(source)
            for route, body in chats("Hi").items():
                response = http.post(route, json=body)
                assert response.status_code in (400, 422) and cause in response.text, route
        finally:
            switch(own)


def test_no_address_in_a_request_is_fetched(http):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/cat.png"
        for part in (
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "input_image", "image_url": url},
            {"type": "input_file", "file_url": url},
            {"type": "image", "source": {"type": "url", "url": url}},
            {"type": "document", "source": {"type": "url", "url": url}},
        ):
            for route, body in chats([part]).items():
                assert http.post(route, json=body).status_code in (400, 422), route
        body = {"prompt": "Hi", "json_schema": {"$ref": url}}
        assert http.post("/v1/completions", json=body).json()["error"]["param"] == "json_schema"
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_a_path_is_no_name_in_any_dialect(server):
    """An unknown `model` is left to the loaded one, and any other name is refused."""
    outside = TINY_CHAT.parent / "lora-pirate"
    with http_client(server, ADMIN_KEY) as http:
        for name in (str(outside), f"../{outside.parent.name}/{outside.name}"):
            for route in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
                reply = http.post(route, json=chats("Hi")[route] | {"model": name})
                assert reply.json()["model"] == TINY_CHAT.name
            for route, body in (
                ("/generate", {"inputs": "Hi", "parameters": {"merged_adapters": {"ids": [name]}}}),
                ("/v1/lora/load", {"loras": [{"name": name}]}),
                ("/v1/model/embedding/load", {"name": name}),
            ):
                response = http.post(route, json=body)
                assert response.status_code in (400, 422) and "not a name inside" in response.text


def test_every_dialect_logs_prompts_as_sent_and_no_secret(server, http):
    replies = []
    for route, body in chats("").items():
        text = f"[/INST] {{x}} %s <red>é {route}"
        replies.append(http.post(route, json=chats(text)[route]))
        assert replies[-1].status_code == 200
        if "token" not in route:  # those generate nothing
            wait_until(lambda text=text: f"user\n{text}<|im_end|>" in server.log())
        replies.append(http.post(route, json=body, headers={"x-api-key": f"{API_KEY}x"}))
    replies.append(
        http.post("/generate", json={"inputs": "", "parameters": {"api_token": [TOKEN]}})
    )
    for text in (server.log(), *(reply.text + str(reply.headers) for reply in replies)):
        assert not any(secret in text for secret in (API_KEY, ADMIN_KEY, TOKEN))
