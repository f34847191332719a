"""Print the effective settings of a DeepSpeed config, or its errors. Starts no ranks."""

import argparse
import json
import sys

from zero_ext.cli.arguments import count
from zero_ext.config.settings import parse_section
from zero_ext.config.source import SECTION, VARIABLE, near_misses, read_config, settings_from_environment
from zero_ext.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a JSON or Hjson file, or base64 text")
    parser.add_argument("--replicas", type=count, metavar="N", help="check the batch sizes for N data-parallel ranks")


def run(args: argparse.Namespace) -> int:
    try:
        config = read_config(args.config)
    except ConfigError as error:
        raise ConfigError(f"{error}. DeepSpeed itself would refuse it too.") from None
    for message in near_misses(config):
        print(f"warning: {message}", file=sys.stderr)

    errors = []
    try:
        settings = parse_section(config[SECTION]) if SECTION in config else settings_from_environment()
    except ConfigError as error:
        errors += str(error).splitlines()
    else:
        if settings is None:
            print(
                f'There is no "{SECTION}" section, so DeepSpeed runs untouched. Add "{SECTION}": {{}} for the defaults.'
            )
        else:
            if SECTION not in config:
                print(f'There is no "{SECTION}" section, so the variable {VARIABLE} decides.', file=sys.stderr)
            print(json.dumps({SECTION: settings.model_dump()}, indent=2), flush=True)

    from zero_ext.cli.deepspeed_parser import quoted_values, refusal_of

    if quoted := list(quoted_values(config)):
        errors += quoted
    elif refusal := refusal_of(args.config, args.replicas):
        errors.append(f"DeepSpeed itself would refuse this config: {refusal}")
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    return int(bool(errors))
