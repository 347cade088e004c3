"""Gathers a request's whole conversation, from its body and from stored responses."""

from pydantic_core import from_json

from common.errors import RequestError
from endpoints.openai.responses.bodies import ResponsesBody
from endpoints.openai.responses.items import ITEM, Item, ItemReference
from endpoints.openai.responses.store import ResponseStore, not_stored


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of items."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


def conversation_of(body: ResponsesBody, store: ResponseStore) -> list[Item]:
    """Raises RequestError."""
    items = []
    if previous := body.previous_response_id:
        if not (stored := store.get(previous)):
            code = "previous_response_not_found"
            raise RequestError(not_stored(previous), "previous_response_id", code)
        earlier = from_json(stored.input) + from_json(stored.response)["output"]
        items = [ITEM.validate_python(item) for item in earlier]
    for item in body.input:
        items.append(_find(item.id, store) if isinstance(item, ItemReference) else item)
    if not (items or body.instructions):
        raise RequestError("input: Send a string, or a list of items.", "input")
    return items


def _find(wanted: str, store: ResponseStore) -> Item:
    stored = store.get("resp_" + wanted.partition("_")[2].partition("_")[0])
    for item in from_json(stored.response)["output"] if stored else ():
        if item["id"] == wanted:
            return ITEM.validate_python(item)
    raise RequestError(not_stored(wanted), "input")
