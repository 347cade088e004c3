"""The generation routes."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response

from endpoints.admission import admit
from endpoints.auth import require_key
from endpoints.json_route import JsonRoute
from endpoints.openai.bodies import ChatBody, CompletionBody, GenerationBody
from endpoints.openai.chat import ChatReply
from endpoints.openai.reply import Reply
from endpoints.openai.text import TextReply
from endpoints.state import ServerState, State
from endpoints.streams import event_stream
from endpoints.transport import while_connected

router = APIRouter(
    prefix="/v1", tags=["OpenAI"], dependencies=[Depends(require_key)], route_class=JsonRoute
)


@router.post("/completions")
async def complete_text(request: Request, body: CompletionBody, state: State) -> Response:
    """Continue a text. With `stream`, the reply is server-sent events."""
    replies = body.n * len(body.prompts)
    served, fields = await admit(request, body, state, body.model, replies, is_chat=False)
    reply = await asyncio.to_thread(TextReply, fields, served, state.config)
    return await _respond(request, body, reply, state)


@router.post("/chat/completions")
async def complete_chat(request: Request, body: ChatBody, state: State) -> Response:
    """Write the assistant's next message. With `stream`, the reply is server-sent events."""
    served, fields = await admit(request, body, state, body.model, body.n)
    reply = await asyncio.to_thread(ChatReply, fields, served, state.config)
    return await _respond(request, body, reply, state)


async def _respond(
    request: Request, body: GenerationBody, reply: Reply, state: ServerState
) -> Response:
    config = state.config
    reply.job.log_start(config.logging)
    if body.stream and not config.developer.disable_request_streaming:
        chunks = reply.stream(body.stream_options.include_usage, config.network.send_tracebacks)
        return event_stream(request, chunks)
    results = await while_connected(request, reply.job.results())
    # Scored prompts can make a reply of megabytes.
    return Response(await asyncio.to_thread(reply.whole, results), media_type="application/json")
