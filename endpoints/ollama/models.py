"""Lists and describes models."""

import asyncio
import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, Request
from pydantic import AliasChoices, ConfigDict, Field

from backends.manager.lease import ServedModel
from backends.manager.names import ModelNames, unaliased
from common.errors import RequestError
from common.protocol.adapters import list_adapters
from common.storage.model_folders import models_in
from common.storage.model_summary import ModelSummary, summarise
from common.tokenization.infill import can_infill
from endpoints.chat import Chat
from endpoints.chat.prompt import write_prompt
from endpoints.dependencies.auth import may_load
from endpoints.dependencies.embeddings import Embeddings
from endpoints.dependencies.state import AppState, State
from endpoints.http.json_text import Json
from endpoints.ollama.errors import OllamaRoute
from endpoints.ollama.values import ModelName, tagged, timestamp
from endpoints.schemas.base import Body
from endpoints.schemas.messages import Message

router = APIRouter(route_class=OllamaRoute)


class ShowBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "my-model"}]})

    model: ModelName = Field(validation_alias=AliasChoices("model", "name"))


class Listing(NamedTuple):
    """What a name stands for."""

    folder: Path
    served: ServedModel | None = None  # if it is a language model that is loaded
    embeds: bool = False


@router.get("/tags")
async def list_tags(request: Request, state: State, embeddings: Embeddings) -> Json:
    """The models, adapters and aliases that this key can use."""
    listings = await _listings(request, state, embeddings)
    cards = await asyncio.to_thread(lambda: [_card(*each) for each in listings.items()])
    return {"models": cards}


@router.post("/show")
async def show(request: Request, body: ShowBody, state: State, embeddings: Embeddings) -> Json:
    """Describe the model that answers to this name. More is known of one that is loaded."""
    listings = await _listings(request, state, embeddings)
    if not (listing := listings.get(unaliased(state.config, body.model))):
        served = state.models.require(body.model)
        listing = Listing(served.model.folder, served)
    return await asyncio.to_thread(_description, body.model, listing)


@router.get("/ps")
async def list_running(state: State) -> Json:
    """The language models that are in memory."""
    cards = []
    for manager in state.models.loaded:
        if manager.is_awake and (served := manager.served):
            info, listing = served.model.info, Listing(served.model.folder, served)
            size = info.weight_bytes + info.cache_bytes + info.state_bytes
            running = {
                "size": size + info.offloaded_bytes,
                "size_vram": 0 if info.device == "CPU" else size,
                "context_length": info.max_seq_len,
                "expires_at": timestamp(time.time() + manager.idle.remaining),
            }
            cards.append(await asyncio.to_thread(_card, served.model.name, listing) | running)
    return {"models": cards}


async def _listings(
    request: Request, state: AppState, embeddings: Embeddings
) -> dict[str, Listing]:
    """Each name that means something of its own to this key. A model that it cannot have loaded is
    left out: an app would offer it, and another would answer."""
    config = state.config
    listings = {it.model.name: Listing(it.model.folder, it) for it in state.models.served}
    if may_load(request, state):
        names = ModelNames(config, served=None)
        on_disk = await asyncio.to_thread(models_in, config.model.model_dirs)
        others = (name for name in on_disk if name not in listings and names.needs_load(name))
        listings |= {name: Listing(on_disk[name]) for name in others}
    if default := state.models.default.served:
        adapters = await asyncio.to_thread(list_adapters, config.lora.lora_dir)
        for name in (*adapters, *config.model.listed_dummies()):
            listings.setdefault(name, Listing(default.model.folder, default))
    aliases = config.model.model_aliases.items()
    listings |= {alias: listings[name] for alias, name in aliases if name in listings}
    if embedder := embeddings.model:
        listings.setdefault(embedder.name, Listing(embedder.folder, embeds=True))
    return listings


def _card(name: str, listing: Listing) -> Json:
    summary = summarise(listing.folder)
    return {
        "name": tagged(name),
        "model": tagged(name),
        "size": summary.size_bytes,
        # Apps tell models apart by it. Hashing the weights would take minutes.
        "digest": hashlib.sha256(f"{name} {summary}".encode(errors="replace")).hexdigest(),
        **_facts(listing, summary),
    }


def _description(name: str, listing: Listing) -> Json:
    summary, served = summarise(listing.folder), listing.served
    family, context = summary.family or "unknown", served.model.info.max_seq_len if served else None
    info = {
        "general.architecture": family,
        "general.basename": served.model.name if served else name,
        "general.parameter_count": summary.parameters,
        f"{family}.context_length": context,
    }
    return {
        "modelfile": "",
        "parameters": f"num_ctx {context}" if context else "",
        "template": served.template.source if served and served.template else "",
        "model_info": {key: value for key, value in info.items() if value},
        **_facts(listing, summary),
    }


def _facts(listing: Listing, summary: ModelSummary) -> Json:
    """The fields that /api/tags and /api/show share."""
    modified, count = 0.0, summary.parameters or 0
    with suppress(OSError):  # a loaded model's folder may have been removed
        modified = listing.folder.stat().st_mtime
    details = {
        "parent_model": "",
        "format": (summary.format or "").lower(),
        "family": summary.family or "",
        "families": [summary.family] if summary.family else [],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        "quantization_level": f"{summary.bits:g}bpw" if summary.bits else "",
    }
    capabilities = ["embedding"] if listing.embeds else _capabilities(listing.served)
    return {"modified_at": timestamp(modified), "details": details, "capabilities": capabilities}


def _capabilities(served: ServedModel | None) -> list[str]:
    """Any model with a chat template can be shown tools."""
    found = {
        "completion": True,
        "tools": served is None or served.template,
        "vision": served and served.model.info.vision,
        "insert": served and can_infill(served.model.tokenizer),
        "thinking": served and _thinks(served),
    }
    return [name for name, has in found.items() if has]


def _thinks(served: ServedModel) -> bool:
    try:
        return write_prompt(served, Chat([Message(role="user", content="Hello")])).tags is not None
    except RequestError:  # it has no template, or a broken one
        return False
