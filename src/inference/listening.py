"""Putting an application on the `inference` command's port."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from inference.access import key_check
from shared.config import Config
from shared.config.cli import API_KEY_VARIABLE
from shared.errors import InputError
from shared.runtime.logs import log


@asynccontextmanager
async def listening(app: web.Application, config: Config, host: str, port: int) -> AsyncIterator[None]:
    """Behind the API key if there is one, and with the routes that receive weights if those come over the network."""
    if key := os.environ.get(API_KEY_VARIABLE):
        app.middlewares.insert(0, key_check(key))
    if config.inference.weight_transport == "network":
        from inference.weight_store import WeightStore

        WeightStore(config.inference).add_to(app)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise InputError(f"inference.port: {error.strerror}") from None
        log.info(f"Serving {config.model.name} on http://{host}:{runner.addresses[0][1]}")
        yield
    finally:
        await runner.cleanup()
