"""From a config to a running server: the port, the model, and then uvicorn."""

import asyncio
import errno
import socket
from contextlib import suppress

import uvicorn
from loguru import logger

from common.config import Config
from common.errors import ConfigError
from endpoints.app import create_app
from endpoints.cors import OriginPolicy
from endpoints.keys import KEY_FILE, load_keys
from endpoints.state import ServerState


def serve(config: Config, model_name: str | None) -> None:
    """Runs until it is told to stop. Raises ConfigError and LoadError."""
    network = config.network
    # The port comes first, so that a busy one does not cost a whole load.
    with _listen(network.host, network.port) as listener:
        if network.disable_auth:
            logger.warning("Keys are off: whoever can reach the port is an admin.")
        state = ServerState(config, keys=None if network.disable_auth else load_keys(KEY_FILE))
        app = create_app(state)
        settings = uvicorn.Config(
            OriginPolicy(app, network),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="on",
            # Longer than clients keep an idle connection, or one may be closed as they reuse it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )

        async def run() -> None:
            # First, so that the model's memory plan sees what this has taken.
            await app.state.embeddings.load_configured()
            if model_name is None:
                logger.warning("No model is loaded. Use /v1/model/load, or set model.model_name.")
            else:
                await state.load_at_start(model_name)
            logger.info("Serving on {0} (try it at {0}/docs)", _address(listener))
            await uvicorn.Server(settings).serve([listener])

        loop_factory = settings.get_loop_factory()  # uvloop, where it is installed
        with suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(run())


def _listen(host: str, port: int) -> socket.socket:
    """On `port`, or on the next one if that is busy, as TabbyAPI does."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(port, min(port + 2, 2**16)):
        try:
            listener = socket.create_server((host, candidate), family=family, backlog=2048)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot listen on {host}, port {candidate}: {error.strerror}. "
                    "Change network.host or network.port."
                ) from None
            logger.warning("Port {} is in use.", candidate)
        else:
            # Connections inherit it. Without it, a token can wait 40 ms for an acknowledgement.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise ConfigError(f"Port {port} and the next are in use. Choose another with --port.")


def _address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
