"""The route that watchdogs poll. It needs no key."""

from datetime import UTC, datetime

from fastapi import APIRouter, Response

from endpoints.embeddings.slot import Embeddings
from endpoints.errors import Json
from endpoints.state import State

router = APIRouter(tags=["Server"])


@router.get("/health")
async def health(state: State, embeddings: Embeddings, response: Response) -> Json:
    """503 from the death of a model's process until it is back. A server with no model, or an
    idle one, is healthy."""
    issues = [
        {
            "time": recovery.failed_at or datetime.now(UTC),
            "description": str(recovery.refusal(failure)),
        }
        for failure, recovery in (
            (state.slot.failure, state.slot.recovery),
            (embeddings.model.failure if embeddings.model else None, embeddings.recovery),
        )
        if failure
    ]
    response.status_code = 503 if issues else 200
    return {"status": "unhealthy" if issues else "healthy", "issues": issues}
