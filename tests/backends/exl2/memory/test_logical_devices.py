from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from backends.exl2.kernels.devices import free_share, visible_devices
from backends.exl2.memory.load_plan import plan_load
from backends.exl2.memory.plan import GIB
from common.config.schema import Config
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.cards import card, install


def test_a_card_that_is_listed_twice_gives_each_half_its_memory(monkeypatch):
    install(monkeypatch, card(free_gib=24), card(free_gib=8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    devices = visible_devices(["cuda:0", "cuda:1", "cuda:0"])
    assert [free_share(devices, index) / GIB for index in range(3)] == [12, 8, 12]


def test_a_card_that_is_not_there_is_named():
    with pytest.raises(LoadError, match=r"developer\.devices lists cuda:63, but torch sees"):
        plan_load(LoadOptions(Path(), devices=("cpu", "cuda:63")))


@pytest.mark.parametrize("name", ["gpu", "cuda", "cuda:-1", "cuda:01", "meta", "cpu,cpu", 0])
def test_a_device_is_the_cpu_or_a_numbered_card(name):
    assert Config(developer={"devices": ["CPU", "cuda:1"]}).developer.devices == ["cpu", "cuda:1"]
    with pytest.raises(ValidationError):
        Config(developer={"devices": [name]})
