"""The start-up hook. setup.py embeds this source in a .pth file, so it runs in every interpreter.

It may import only what the interpreter has already loaded, and must never raise.
"""

import os
import sys


class ZeroExtFinder:
    """Arms zero_ext once ``deepspeed`` is imported.

    It stays on ``sys.meta_path``, because libraries probe with ``find_spec`` without importing.
    """

    def __init__(self, always: bool = False) -> None:
        self.always = always

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "deepspeed":
            return None
        if not self.always and os.environ.get("ZERO_EXT_DISABLE", "").lower() not in ("", "0", "false", "no"):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        specs = (finder.find_spec(name, None) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec), None)
        # A loader that serves many modules, such as a zip importer, is not ours to change.
        if spec and spec.loader and getattr(spec.loader, "name", None) == name:
            load = spec.loader.exec_module

            def load_and_arm(module: "type(sys)") -> None:  # type: ignore[valid-type]
                load(module)
                try:
                    __import__("zero_ext.activation").activation.arm()
                except Exception as error:
                    print(f"zero_ext cannot start, so a zero_ext section has no effect: {error!r}", file=sys.stderr)

            spec.loader.exec_module = load_and_arm  # type: ignore[method-assign]
        return spec


if __name__ == "zero_ext_startup":
    sys.meta_path.insert(0, ZeroExtFinder())  # type: ignore[arg-type]
