"""Failures in Anthropic's shape."""

from collections.abc import Mapping

from fastapi import Response
from pydantic_core import to_json

from endpoints.errors import DialectRoute, Failure, Json


class AnthropicRoute(DialectRoute):
    def refusal(self, failure: Failure, headers: Mapping[str, str] | None) -> Response:
        body = error_body(failure.body()["error"])
        return Response(to_json(body), failure.status, headers, "application/json")


def error_body(error: Json) -> Json:
    """From OpenAI's error object. It is also the event that ends a failed stream."""
    kind = "api_error" if error["type"] == "server_error" else "invalid_request_error"
    message = error["message"]
    if error["code"] == "invalid_api_key":
        kind = "authentication_error"
    elif error["code"] == "context_length_exceeded":  # clients know it by these words alone
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": error | {"type": kind, "message": message}}
