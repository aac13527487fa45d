"""Parses the `qualify` command line."""

import argparse
import io
import sys
from pathlib import Path

from qualify.errors import ConfigError, Failure
from qualify.portable.files import BundleError
from qualify.portable.junit import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qualify", description="Set up and enforce the gate. pytest runs it."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="add a checkpoint to models.toml in this folder")
    init.add_argument("checkpoint", help="a hub id, a folder, a saved model, or a lone ONNX file")
    init.add_argument("--samples", metavar="PATH", help="your real inputs: a file or a folder")
    init.add_argument("--onnx", metavar="FILE", help="qualify this file, with `axes` that fit it")
    init.add_argument("--tokenizer", help="a hub id or a folder, if the checkpoint has none")
    init.add_argument("--name", help="the entry's name; default: from the checkpoint's")
    init.add_argument("--task", help="default: inferred from the checkpoint")
    init.add_argument("--target", default="jetpack-6.2", help="default: %(default)s")
    init.add_argument("--ci", choices=("github", "gitlab"), help="also write a pipeline")
    init.add_argument(
        "--install-from",
        metavar="URL",
        help="where the pipeline installs qualify from; default: where this copy came from",
    )
    verify = commands.add_parser("verify", help="exit 0 only if a bundle is fit to deploy")
    verify.add_argument("--model", metavar="NAME", help="also demand that it is this model's")
    compare = commands.add_parser("compare", help="show what changed between bundles")
    compare.add_argument("bundles", nargs="+", type=Path, help="reports/<model> folders")
    package = commands.add_parser("package", help="write a model repository from a bundle")
    package.add_argument("--for", dest="server", choices=("triton",), required=True)
    package.add_argument(
        "--out", type=Path, default="model_repository", help="default: %(default)s"
    )
    for command in (verify, package):
        command.add_argument("bundle", type=Path, help="a reports/<model> folder")
        command.add_argument(
            "--require-device",
            action="store_true",
            help="also demand a passing replay from a Jetson that matches the target",
        )
        command.add_argument(
            "--engine",
            type=Path,
            metavar="FILE",
            help="also demand that this engine, or each in this folder, was the one replayed",
        )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if args.command == "verify":
            from qualify.cli.verify import verify

            return verify(args.bundle, args.require_device, args.engine, args.model)
        if args.command == "package":
            from qualify.cli.package import package

            return package(args.bundle, args.out, args.require_device, args.engine)
        if args.command == "compare":
            from qualify.cli.compare import compare

            compare(args.bundles)
        else:
            from qualify.cli.init import init

            init(args)
        return 0
    except (ConfigError, Failure, BundleError, OSError) as error:
        print(printable(f"qualify {args.command}: {error}"), file=sys.stderr)
        return 1 if args.command in ("verify", "package") else 4
