"""``deepspeed --module zero_ext SCRIPT [ARGS]`` runs a script with the plugin armed, without the start-up hook."""

import os
import runpy
import sys

from zero_ext import activation, cli


def main(arguments: list[str]) -> int:
    # The launcher puts its own flag before the script's name.
    count = next(
        (i for i, argument in enumerate(arguments) if not argument.startswith("--local_rank=")), len(arguments)
    )
    from_launcher, rest = arguments[:count], arguments[count:]
    if not from_launcher and (not rest or rest[0] in cli.COMMANDS or rest[0].startswith("-")):
        return cli.main(rest)
    if not rest or not os.path.exists(rest[0]):
        problem = f"there is no script {rest[0]}" if rest else "no script is named"
        print(f"zero_ext: {problem}. Usage: deepspeed --module zero_ext SCRIPT [ARGS]", file=sys.stderr)
        return 2
    script = rest[0]
    sys.argv = [script, *from_launcher, *rest[1:]]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    # Not at once: the script may set variables that DeepSpeed and torch read when they are imported.
    activation.arm_on_import(activation.WithoutSection.STOCK_WITH_WARNING)
    runpy.run_path(script, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
