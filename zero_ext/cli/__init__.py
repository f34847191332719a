"""The ``zero-ext`` command. Each subcommand is a module with ``configure(parser)`` and ``run(args)``."""

import argparse
import sys

import zero_ext
from zero_ext.cli import check, demo, export, plan, report, schedule
from zero_ext.errors import ZeroExtError

COMMANDS = {"demo": demo, "check": check, "schedule": schedule, "plan": plan, "report": report, "export": export}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zero-ext", description="Tools of the zero_ext plugin for DeepSpeed.")
    parser.add_argument("--version", action="version", version=f"zero_ext {zero_ext.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(arguments)
    try:
        return COMMANDS[args.command].run(args)
    except ZeroExtError as error:
        print(f"zero-ext {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
