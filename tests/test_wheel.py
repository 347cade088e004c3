"""Builds the wheel, and installs it where it can borrow this environment's libraries."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.server import FIXTURES, ROOT, running_server

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's list of files")
SHIPPED = ("backends", "common", "endpoints", "sampler_overrides", "templates")
USERS_OWN = (
    *("config.yml", "api_tokens.yml", "models/mine/config.json", "loras/mine/adapter.py"),
    *("templates/mine.jinja", "sampler_overrides/mine.yml", "docker/data/api_tokens.yml"),
)


@pytest.fixture(scope="module")
def sources():
    """With new files that are not committed yet, but not the user's, in the two shared folders."""

    def listed(*words):
        names = subprocess.check_output(["git", "ls-files", "-z", *words], cwd=ROOT).decode()
        return {name for name in names.split("\0") if (ROOT / name).is_file()}

    return listed(":!tests/fixtures") | listed("--others", "--exclude-standard", *SHIPPED[:3])


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    for name in (*sources, *USERS_OWN):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / (name if name in sources else "LICENSE"), clone / name)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True)
    [path] = (clone / "dist").iterdir()
    return path


def test_it_holds_every_source_and_data_file_and_nothing_else(sources, wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    wanted = {name for name in sources if name.split("/")[0] in SHIPPED}
    assert {".py", ".cu", ".cuh", ".html", ".jinja", ".yml"} <= {Path(it).suffix for it in wanted}
    assert held == {f"tortie/{it}" for it in wanted | {"main.py", "start.py", "config_sample.yml"}}


def test_its_command_serves_a_model_from_another_folder(wheel, tmp_path, monkeypatch):
    environment, folder = tmp_path / "environment", tmp_path / "elsewhere"
    venv.create(environment)
    paths = sysconfig.get_paths("venv", {"base": environment})
    python = shutil.which("python", path=paths["scripts"])
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    # A folder that is added like this has its own .pth files ignored, so the clone stays hidden.
    Path(paths["purelib"], "libraries.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder.mkdir()
    assert subprocess.run([python, "-c", "import backends"], cwd=folder).returncode == 1

    settings = {"prompt_template": "chatml", "override_preset": "safe_defaults"}
    settings["program"] = [shutil.which("tortie", path=paths["scripts"])]
    with running_server(folder, FIXTURES / "tiny-chat-4.5bpw", **settings) as server:
        assert "Chat template: chatml" in server.log()
        assert server.request("/v1/sampling/overrides")["selected_preset"] == "safe_defaults"
        # A schema is checked in a process of its own, which must find the package too.
        body = {"messages": [{"role": "user", "content": "Describe Peru as JSON."}]}
        body |= {"temperature": 0, "json_schema": {"type": "object"}}
        reply = server.request("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        assert json.loads(reply) == {"country": "Peru", "capital": "Lima"}
        page = httpx.get(server.url, headers={"Accept": "text/html"}, trust_env=False)
        assert page.content == (ROOT / "endpoints/web/static/index.html").read_bytes()
