"""Runs any of the benchmarks: python -m benchmarks NAME [ARGUMENT...]

Without a name it lists them, and NAME --help says what one does and takes.
"""

import ast
import subprocess
import sys
from difflib import get_close_matches
from pathlib import Path

HERE = Path(__file__).resolve().parent


def scripts():
    """The source of each benchmark, by its name. The other files are what they import."""
    sources = {path.stem: path.read_text("utf-8") for path in sorted(HERE.glob("[!_]*.py"))}
    return {name: text for name, text in sources.items() if '__name__ == "__main__"' in text}


def main(name=None, *arguments):
    sources = scripts()
    docstrings = {each: ast.get_docstring(ast.parse(text)) for each, text in sources.items()}
    if name in (None, "-h", "--help"):
        print(__doc__)
        for each, docstring in docstrings.items():
            print(f"  {each:<18}{docstring.splitlines()[0]}")
    elif name not in sources:
        likely = "".join(f" Did you mean {it}?" for it in get_close_matches(name, sources, 1))
        sys.exit(f"There is no benchmark {name!r}.{likely} There are: {', '.join(sources)}.")
    elif "argparse" not in sources[name] and _wants_usage(sources[name], arguments):
        print(docstrings[name])
    else:
        sys.exit(subprocess.call([sys.executable, HERE / f"{name}.py", *arguments]))


def _wants_usage(source, arguments):
    """For a script that reads its own arguments, and so has no --help."""
    return {"-h", "--help"}.intersection(arguments) or (not arguments and "sys.argv" in source)


if __name__ == "__main__":
    main(*sys.argv[1:])
