"""Families with routers or gates of their own, in the formats in which they are published."""

import json
import re
from functools import partial

import pytest

from tests.backends.exl2.config.test_families import CASES
from tests.backends.exl2.formats import packers
from tests.backends.exl2.model.test_latent_attention import saved
from tests.backends.exl2.model.test_recurrent import difference

FORMATS = packers.FORMATS | {"exl3": (partial(packers.exl3, codebook="mcg"), packers.EXL3)}


@pytest.mark.parametrize(
    "case", ["Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM", "MuseGlimmerForConditionalGeneration"]
)
def test_a_family_loads_with_its_text_layers_quantised(case, tmp_path):
    # Every format takes multiples of 128.
    config = json.loads(re.sub(r": (160|200)\b", ": 128", json.dumps(CASES[case])))
    saved(folder := tmp_path / "original", case, config)
    keys = r"^(?!.*vision).*layers\.\d.*(_proj|\.w\d)\."
    for name in "fp8", "nvfp4", "exl3":
        packed = packers.write_model(folder, tmp_path / name, *FORMATS[name], keys)
        assert difference(*packed) < 1e-4, name
