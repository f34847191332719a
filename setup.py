"""Builds the package together with its start-up hook, a ``.pth`` file beside it in site-packages."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK_SOURCE = Path(__file__).parent / "zero_ext" / "_startup.py"
HOOK_FILE = "zero_ext_startup.pth"


def hook_line() -> str:
    """The hook's source on one line, so that starting an interpreter imports nothing of ours."""
    source = HOOK_SOURCE.read_text(encoding="utf-8")
    # A virtual environment reads its .pth files twice.
    present = "any(type(finder).__name__ == 'ZeroExtFinder' for finder in sys.meta_path)"
    return f"import sys; {present} or exec({source!a}, {{'__name__': 'zero_ext_startup'}})\n"


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable build discards build_lib; its wheel is assembled in install_lib.
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        (root / HOOK_FILE).write_text(hook_line(), encoding="ascii")


setup(cmdclass={"build_py": BuildWithHook})
