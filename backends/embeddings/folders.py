"""Tells embedding models from the chat models that share their folder."""

import os
from pathlib import Path

from common.errors import LoadError
from common.model_folders import name_parts

# Says how token states become one vector. Without it sentence-transformers guesses, and would
# make meaningless vectors of a quantised chat model.
_MODULES = "modules.json"


def list_embedding_models(model_dir: Path) -> list[str]:
    names = (modules.parent.name for modules in model_dir.glob(f"*/{_MODULES}"))
    return sorted(name for name in names if not name.startswith("."))


def find_embedding_model(model_dir: Path, name: str) -> Path:
    folder = model_dir.joinpath(*name_parts(name))
    if not os.path.isfile(folder / _MODULES):  # noqa: PTH113 (pathlib raises on a long name)
        models = ", ".join(list_embedding_models(model_dir)) or "none"
        raise LoadError(
            f"{model_dir.absolute()} has no folder {name!r} with a {_MODULES}, as a "
            f"sentence-transformers model has. Embedding models there: {models}."
        )
    return folder
