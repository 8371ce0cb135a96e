"""Who may use the `inference` command's port."""

import argparse
import os

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from inference.inside_vllm.tandem_key_check import REFUSAL, is_allowed
from shared.config import InferenceConfig
from shared.config.cli import API_KEY_VARIABLE
from shared.errors import InputError
from shared.rpc.sockets import is_loopback


def require_key_beyond_loopback(inference: InferenceConfig) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--host", nargs="?", const="", default=inference.host)
    vllm_host = parser.parse_known_args(inference.vllm_args)[0].host
    for setting, host in {"inference.host": inference.host, "inference.vllm_args": vllm_host}.items():
        if not (os.environ.get(API_KEY_VARIABLE) or is_loopback(host)):
            raise InputError(
                f"{setting}: other machines could reach the host {host!r}, and replace the weights. Set "
                f"{API_KEY_VARIABLE} to the same random text here and for the run, such as the output of "
                "`openssl rand -hex 32`"
            )


def key_check(key: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_allowed(key, request.raw_path.partition("?")[0], os.fsencode(request.headers.get("Authorization", ""))):
            return await handler(request)
        headers = {"WWW-Authenticate": "Bearer"}
        return web.Response(status=401, body=REFUSAL, content_type="application/json", headers=headers)

    return check
