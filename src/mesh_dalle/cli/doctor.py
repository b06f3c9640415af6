"""`mesh-dalle doctor`."""

import argparse
import platform
import tempfile

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = (
        "where to try saving, such as your bucket; several hosts need one that they share (default: a temporary one)"
    )
    parser.add_argument("--scratch", metavar="DIR", help=summary)
    options.add_devices(parser, default=options.FOUND)


def run(args: argparse.Namespace) -> None:
    engine = options.found_engine(args)
    from mesh_dalle.training import doctor

    if engine.processes.count > 1 and not args.scratch:
        raise UserError(
            "Several hosts save together. Add --scratch, with a folder that they share, such as gs://BUCKET."
        )

    def report(line: str) -> None:
        if engine.processes.is_first:
            print(line, flush=True)

    report(f"{stack.versions()}\n{platform.platform()}\nOn {engine.description}")
    folder = (
        storage.absolute(args.scratch) if args.scratch else args.until_done.enter_context(tempfile.TemporaryDirectory())
    )
    findings = []
    for finding in doctor.examine(engine, folder):
        findings.append(finding)
        report(doctor.line_of(finding))
    report(doctor.line_of(doctor.speed(engine, folder)))
    doctor.insist(findings)
