"""The command-line parser: a flag for every setting, and the subcommands."""

import argparse
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from pydantic import SecretStr

from common.config.sources import FLAGS, add_flags, suggest
from common.runtime.version import version

_TOKEN_HELP = "For a private or gated repository. HF_TOKEN also serves."


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line, or exits with a usage error. `command` is None for serving."""
    parser = argparse.ArgumentParser(
        prog="tortie",
        usage="%(prog)s [--config PATH] [--KEY VALUE ...] [COMMAND]",
        description="Serves an EXL2 model over OpenAI's API. Flags override TABBY_* variables, "
        "which override the config file.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=Path, metavar="PATH", help="In place of ./config.yml.")
    parser.add_argument("--version", action="version", version=f"Tortie {version()}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog=parser.prog)
    _add_bench(commands.add_parser("bench", help="Measure a model's speed on this machine."))
    _add_cluster(commands.add_parser("cluster", help="Serve a model as replicas on a Ray cluster."))
    _add_convert(commands.add_parser("convert", help="Quantise an FP16 or BF16 model to EXL2."))
    _add_doctor(commands.add_parser("doctor", help="Check the machine, the config and the model."))
    _add_download(commands.add_parser("download", help="Fetch a model from the Hugging Face Hub."))
    _add_eval(commands.add_parser("eval", help="Measure what a quantisation or cache mode loses."))
    _add_fit(commands.add_parser("fit", help="Say which of a model's branches fit this machine."))
    _add_models(commands.add_parser("models", help="List the models in model_dir."))
    _add_run(commands.add_parser("run", help="Serve a model, and download it if need be."))
    for command, what, default in (
        ("export-config", "a sample config file", "config_sample.yml"),
        ("export-openapi", "the API's OpenAPI schema", "openapi.json"),
    ):
        export = commands.add_parser(command, help=f"Write {what}.")
        export.add_argument("--export-path", type=Path, default=Path(default), metavar="PATH")
    add_flags(parser)

    # Checked first, or argparse would take a misspelt flag's value for a command.
    known = [*FLAGS, "--config", "--help", "--version"]
    for word in takewhile(lambda word: word not in commands.choices, words):
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag not in known:
            parser.error(f"there is no flag {flag}.{suggest(flag, known)}")
    return parser.parse_args(words)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "tortie bench [--streams N ...] [--compare-splits] [--json] [--config PATH] "
        "[--KEY VALUE ...]"
    )
    parser.description = "Prints a model's speed beside the limit that its device's memory sets."
    parser.add_argument(
        "--streams",
        nargs="+",
        type=_count,
        default=[1, 8, 32],
        metavar="N",
        help="How many replies to generate at once, for each row. The default is 1 8 32.",
    )
    parser.add_argument(
        "--compare-splits",
        action="store_true",
        help="Measure with and without tensor parallelism, on several GPUs.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
    _add_settings(parser)


def _add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "tortie cluster [--address HOST:PORT] [--replicas N] [--gpus-per-replica N] "
        "[--config PATH] [--KEY VALUE ...]"
    )
    parser.description = "Serves the model from replicas on a running Ray cluster, at one address."
    parser.add_argument(
        "--address",
        default="auto",
        metavar="HOST:PORT",
        help="Of Ray's head. The default is RAY_ADDRESS, or the cluster that this machine is in.",
    )
    parser.add_argument(
        "--replicas",
        type=_count,
        metavar="N",
        help="The default is as many as the GPUs allow, or without GPUs one for each machine.",
    )
    parser.add_argument(
        "--gpus-per-replica",
        type=_count,
        metavar="N",
        help="For a model that is split over one machine's GPUs. The default is 1, if any.",
    )
    _add_settings(parser)


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tortie doctor [--config PATH] [--KEY VALUE ...]"
    parser.description = (
        "Reports the GPUs, the driver, torch, the kernels, and whether the model fits. It changes "
        "nothing. Its exit status is 0 if the server would start."
    )
    _add_settings(parser)


def _add_fit(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "tortie fit MODEL [--vram GB,GB] [--bandwidth GB/S] [--json] [--token TOKEN] "
        "[--config PATH] [--KEY VALUE ...]"
    )
    parser.description = (
        "Prints each branch's size, the longest context that fits in each cache mode, and the "
        "speed that the memory allows. It reads no weights. Its exit status is 0 if any would load."
    )
    _add_model(parser)
    parser.add_argument(
        "--vram",
        type=lambda word: tuple(map(_amount, word.split(","))),
        default=(),
        metavar="GB,GB",
        help="Ask about another machine: 24 for one card, or 24,12 for two.",
    )
    parser.add_argument(
        "--bandwidth",
        type=_amount,
        metavar="GB/S",
        help="Of the cards' memory, for the speed. Without --vram, the default is to measure it.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
    _add_settings(parser)


def _add_models(parser: argparse.ArgumentParser) -> None:
    parser.description = "Prints each model's name, format, bits a weight and size."
    _add_model_dir(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tortie run MODEL [--token TOKEN] [--config PATH] [--KEY VALUE ...]"
    parser.description = (
        "Serves a model. A repository is downloaded the first time: without a branch, the best "
        "one that fits this machine."
    )
    _add_model(parser)
    _add_settings(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="OWNER/NAME[:BRANCH] on the Hub, a folder, or a listed name."
    )
    parser.add_argument("--token", type=SecretStr, help=_TOKEN_HELP)


def _add_model_dir(parser: argparse.ArgumentParser) -> None:
    # These may also stand before the command, and a default here would erase them.
    parser.add_argument("--config", type=Path, metavar="PATH", default=argparse.SUPPRESS)
    parser.add_argument("--model-dir", nargs=1, metavar="PATH", default=argparse.SUPPRESS)


def _add_eval(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "tortie eval MODEL [--against MODEL] [--text PATH] [--context N] [--tokens N] [--json] "
        "[--config PATH] [--KEY VALUE ...]"
    )
    parser.description = (
        "Prints a model's perplexity, and how far its predictions are from another's."
    )
    parser.add_argument("model", metavar="MODEL", help="A path, a name or OWNER/NAME[:BRANCH].")
    parser.add_argument(
        "--against",
        metavar="MODEL",
        help="The reference, which gets an FP16 cache. To judge --cache-mode, name the same model.",
    )
    parser.add_argument("--text", type=_path, metavar="PATH", help="In place of the built-in text.")
    parser.add_argument(
        "--context",
        type=_count,
        metavar="N",
        help="The tokens in each passage. The default is 2048, or the model's context if less.",
    )
    parser.add_argument(
        "--tokens",
        type=_count,
        default=16384,
        metavar="N",
        help="The most that are read of the text. The default is 16384.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
    _add_settings(parser)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    # Settings may also stand before the command, and a default here would erase them.
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--config", type=Path, metavar="PATH", help="In place of ./config.yml.")
    add_flags(parser)


def _count(word: str) -> int:
    if not (word.isdecimal() and int(word)):
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def _amount(word: str) -> float:
    if not (re.fullmatch(r" *\d{1,6}(\.\d+)? *", word) and float(word)):
        raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0")
    return float(word)


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.description = "Makes an EXL2 folder. IN is only read, and OUT appears when it is whole."
    parser.add_argument("source", type=_path, metavar="IN", help="The original model's folder.")
    parser.add_argument("destination", type=_path, metavar="OUT", help="The folder to make.")
    parser.add_argument(
        "--bits", type=float, default=4.5, help="For each weight, from 2 to 8. The default is 4.5."
    )
    parser.add_argument(
        "--head-bits",
        type=int,
        metavar="BITS",
        help="For the output layer: 2 to 6, or 8. The default is 6, or 8 if --bits is above 6.",
    )
    parser.add_argument(
        "--method",
        choices=("auto", "calibrated", "quick"),
        default="auto",
        help="calibrated measures the model on a text. quick only rounds, and loses more. "
        "The default, auto, is calibrated where a GPU has room for a layer.",
    )
    parser.add_argument(
        "--text", type=_path, metavar="PATH", help="Calibrate on this, and not the built-in text."
    )


def _path(word: str) -> Path:
    """Expands ~ in a path, since Windows's shells leave it as it is."""
    return Path(os.path.expanduser(word))  # noqa: PTH111 (pathlib raises on an unknown user)


def _add_download(parser: argparse.ArgumentParser) -> None:
    parser.description = "If it is cut short, the same command takes it up where it stopped."
    parser.add_argument("repo_id", help="The repository, as owner/name.")
    parser.add_argument(
        "--revision", help="A branch, tag or commit, such as 4.0bpw. auto: the best that fits."
    )
    parser.add_argument("--folder-name", help="In place of the repository's name.")
    parser.add_argument("--repo-type", choices=("model", "lora"), default="model")
    for flag, verb in (("--include", "Fetch only"), ("--exclude", "Leave out")):
        parser.add_argument(
            flag, nargs="+", default=[], metavar="PATTERN", help=f"{verb} the files that match."
        )
    parser.add_argument("--token", help=_TOKEN_HELP)
    _add_model_dir(parser)
    for flag in ("--chunk-limit", "--timeout"):  # TabbyAPI's
        parser.add_argument(flag, help=argparse.SUPPRESS)
