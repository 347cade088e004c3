from functools import cache

import pytest

from tests.backends.exl2.drafting.support import save_pair


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    @cache
    def pair(name):
        with pytest.MonkeyPatch.context() as patch:
            return save_pair(tmp_path_factory.mktemp("pair"), name, patch)

    return pair
