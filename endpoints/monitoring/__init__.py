"""What the server is doing: `/metrics`, `/v1/status`, and a line in the log for each request."""

from fastapi import FastAPI

from endpoints.monitoring import routes
from endpoints.monitoring.metrics import Metrics
from endpoints.monitoring.middleware import Metered


def install(app: FastAPI) -> None:
    """Call it after adding every other middleware, so that it sees their refusals too."""
    app.state.metrics = Metrics()
    app.add_middleware(Metered, metrics=app.state.metrics)
    app.include_router(routes.router)
