"""Parses the `qualify` command line."""

import argparse
import io
import sys
from pathlib import Path

from qualify.devices.options import add_device_options
from qualify.errors import ConfigError, Failure
from qualify.portable.files import BundleError
from qualify.portable.junit import printable
from qualify.portable.replay.options import add_options, read_options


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
    replay = commands.add_parser("replay", help="run a bundle on devices, over ssh")
    add_device_options(replay.add_argument)
    add_options(replay)
    replay.add_argument("bundle", type=Path, help="a reports/<model> folder")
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
            help="also demand a passing replay on each module, with the target's JetPack",
        )
        command.add_argument("--module", metavar="NAME", help="go by this module's replay alone")
        command.add_argument(
            "--engine",
            type=Path,
            metavar="FILE",
            help="also demand that this engine, or each in this folder, was the one replayed",
        )
    return parser


def _replay(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from qualify.cli.replay import replay
    from qualify.devices.session import ReplaySettings

    if not args.qualify_devices:
        parser.error("replay needs --device, with an ssh destination")
    settings = ReplaySettings(read_options(parser, args), args.device_python, args.keep_on_device)
    try:
        return replay(args.bundle, args.qualify_devices, settings)
    except KeyboardInterrupt:
        print("qualify replay: interrupted", file=sys.stderr)
        return 2


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    parser = _parser()
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if args.command == "verify":
            from qualify.cli.verify import verify

            return verify(args.bundle, args.require_device, args.engine, args.model, args.module)
        if args.command == "package":
            from qualify.cli.package import package

            return package(args.bundle, args.out, args.require_device, args.engine, args.module)
        if args.command == "replay":
            return _replay(parser, args)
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
