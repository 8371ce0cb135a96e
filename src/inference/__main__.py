"""The `inference` command."""

import asyncio

from shared.cli import read_config
from shared.placement import CoreShare, keep_freed_memory
from shared.processes import run_program


def serve() -> None:
    config = read_config("inference", "Start a server by itself, on loopback at inference.port.")
    cores = CoreShare(config, for_trainer=False)
    keep_freed_memory()
    from inference.server import Server

    asyncio.run(Server(config, cores).serve(config.inference.port))


def main() -> None:
    run_program(serve, outlive_sigterm_as_child=True)


if __name__ == "__main__":
    main()
