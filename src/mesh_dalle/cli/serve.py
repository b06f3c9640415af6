"""`mesh-dalle serve`."""

import argparse
import os
from contextlib import closing, suppress

from mesh_dalle.cli import options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.errors import Failure, Interrupted, UserError
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.console import say

_SHORTEST_KEY = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="runs, exports or checkpoints, as `sample` takes them")
    add("--host", default="127.0.0.1", help="any but loopback needs MESH_DALLE_API_KEY (default: 127.0.0.1)")
    add("--port", type=int, default=7860, help="0 takes any that is free (default: 7860)")
    options.add_overrides(parser, "predict_batch_size=64")
    options.add_devices(parser, many_hosts=False)


def run(args: argparse.Namespace) -> None:
    stack.require_extra("serve", "gradio", "Serving")
    from mesh_dalle.serving.guard import KEY_VARIABLE, is_loopback

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if len(key) < _SHORTEST_KEY and not is_loopback(args.host):
        raise UserError(
            f"Others could reach --host {args.host}, so it needs a key of {_SHORTEST_KEY} characters or more. Run:\n"
            f"  export {KEY_VARIABLE}=$(python3 -c 'import secrets; print(secrets.token_hex(16))')"
        )
    settings, engine = parse_overrides(args.set), options.engine_of(args)
    if engine.processes.count > 1:
        raise UserError("`serve` runs on one host. Use a smaller TPU, or leave --tpu out.")
    from mesh_dalle.serving import server
    from mesh_dalle.serving.studio import Studio
    from mesh_dalle.training.signals import stop_requests

    studio = Studio(engine, settings, [*options.device_flags(args), *(f"--set={x}" for x in args.set)])
    with server.listen(args.host, args.port) as listener, suppress(Interrupted), stop_requests():
        for name in dict.fromkeys(args.models):
            say(f"Loading {name}.")
            studio.add(name)
        with closing(server.Server(studio, listener, key)) as running:
            login = f"\nLog in with any name, and {KEY_VARIABLE} as the password." if key else ""
            say(f"Open {running.url}{login}\nThe API's base URL is {running.url}v1\nCtrl-C stops it.")
            running.wait()
            raise Failure("The server has ended by itself.")
    say("Stopped.")
