"""Tortie's entry point. Spawned processes import this file again, so its top level stays light."""

import argparse
import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.config import Config


def main() -> None:
    # Installed as `tortie`, the application's folders lie beside this file and not on the path.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    # Windows gives a redirected stream its code page, which lacks most of the world's characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind, so that child processes end too. While it serves, uvicorn handles the signal first.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    from loguru import logger

    from common.config.cli import parse_arguments
    from common.errors import TortieError
    from common.runtime.logs import setup_logging

    setup_logging()
    arguments = parse_arguments(sys.argv[1:])
    commands = {
        None: _serve,
        "bench": _bench,
        "cluster": _cluster,
        "convert": _convert,
        "doctor": _doctor,
        "download": _download,
        "eval": _eval,
        "export-config": _export_config,
        "export-openapi": _export_openapi,
        "fit": _fit,
        "models": _models,
        "run": _serve,
    }
    try:
        commands[arguments.command](arguments)
    except TortieError as error:
        logger.error("{}", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _serve(arguments: argparse.Namespace) -> None:
    from common.runtime.heap import lasting

    config, model_name = _config_and_model(arguments)
    with lasting():
        from endpoints.server import serve

    serve(config, model_name)


def _bench(arguments: argparse.Namespace) -> None:
    from backends.bench.report import run_benchmark
    from backends.bench.splits import compare_splits
    from common.config.setup import setup_at_start
    from common.errors import ConfigError

    config, model_name = _config_and_model(arguments)
    if model_name is None:
        raise ConfigError("Name the model to measure, with --model-name.")
    run = compare_splits if arguments.compare_splits else run_benchmark
    report = run(setup_at_start(config, model_name).options, arguments.streams)
    print(report.model_dump_json() if arguments.json else report.table())


def _cluster(arguments: argparse.Namespace) -> None:
    from common.errors import ConfigError

    # Read at Ray's import. It would fold the lines of different requests into one.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    try:
        from endpoints.cluster.command import serve_cluster
    except ImportError as error:
        raise ConfigError(
            f'A cluster needs Ray Serve, which is the optional extra "ray" ({error}). Install it '
            f'with `{sys.executable} -m pip install "ray[serve]>=2.61,<2.62"`.'
        ) from None
    config, model_name = _config_and_model(arguments)
    if model_name is None:
        raise ConfigError("Name the model for the replicas, with --model-name.")
    wanted = arguments.address, arguments.replicas, arguments.gpus_per_replica
    serve_cluster(config, model_name, *wanted)


def _convert(arguments: argparse.Namespace) -> None:
    from backends.exl2.conversion.command import convert

    paths = arguments.source, arguments.destination
    convert(*paths, arguments.bits, arguments.head_bits, arguments.method, arguments.text)


def _doctor(arguments: argparse.Namespace) -> None:
    from endpoints.doctor.report import examine

    sys.exit(0 if examine(lambda: _read_config(arguments)) else 1)


def _download(arguments: argparse.Namespace) -> None:
    from backends.fit.choosing import download_best
    from common.hub.downloads import DownloadSpec

    config, _ = _read_config(arguments)
    download_best(DownloadSpec.model_validate(vars(arguments)), config)


def _eval(arguments: argparse.Namespace) -> None:
    from backends.evaluation.report import evaluate
    from backends.fit.choosing import options_for

    config, _ = _read_config(arguments)
    model = options_for(config, arguments.model)
    reference = options_for(config, arguments.against) if arguments.against else None
    report = evaluate(model, reference, arguments.text, arguments.context, arguments.tokens)
    print(report.model_dump_json() if arguments.json else report.table())


def _fit(arguments: argparse.Namespace) -> None:
    from backends.fit.choosing import fit_model
    from backends.fit.question import Machine

    config, _ = _read_config(arguments)
    bandwidth = arguments.bandwidth and arguments.bandwidth * 1e9
    machine = Machine(arguments.vram, bandwidth, measures_bandwidth=True)
    report = fit_model(config, arguments.model, arguments.token, machine)
    print(report.model_dump_json() if arguments.json else report.table())
    sys.exit(0 if report.best else 1)


def _models(arguments: argparse.Namespace) -> None:
    from backends.fit.listing import describe_models

    config, _ = _read_config(arguments)
    print(describe_models(config.model.model_dirs))


def _export_openapi(arguments: argparse.Namespace) -> None:
    from common.storage.exports import export
    from endpoints.app import create_app
    from endpoints.dependencies.state import AppState

    config, _ = _read_config(arguments)
    schema = create_app(AppState(config, keys=None)).openapi()
    export(json.dumps(schema, indent=2) + "\n", arguments.export_path, own_name="openapi.json")


def _export_config(arguments: argparse.Namespace) -> None:
    from common.config.sample import write_sample

    write_sample(arguments.export_path)


def _config_and_model(arguments: argparse.Namespace) -> tuple["Config", str | None]:
    from backends.manager.starter_model import choose_model
    from common.config.inactive import warn_of_inactive_keys

    config, path = _read_config(arguments)
    warn_of_inactive_keys(config)
    if arguments.command == "run":
        from backends.fit.choosing import obtain

        config.model.model_name = obtain(config, arguments.model, arguments.token)
    return config, choose_model(config, has_config_file=path is not None)


def _read_config(arguments: argparse.Namespace) -> tuple["Config", Path | None]:
    from common.config.load import find_config_file, load_config

    path = arguments.config or find_config_file(Path())
    return load_config(path, os.environ, arguments), path


if __name__ == "__main__":
    main()
