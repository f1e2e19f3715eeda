import uuid
from functools import partial

import pytest

from trimtab_core.access.credentials import ensure_tokens, prepare_home
from trimtab_core.home import Home
from trimtab_runtime.access.tokens import Tokens
from trimtab_runtime.store import Store


@pytest.fixture
async def open_store(stack):
    """Opens stores on one new database, as successive starts of a service would."""
    database, opened = f"test_{uuid.uuid4().hex}", []

    def open_one():
        opened.append(Store(stack.mongo_url, database, prefix="test", service_name="test"))
        return opened[-1]

    yield open_one
    for store in opened:
        store.close()


@pytest.fixture
def make_tokens(tmp_path):
    prepare_home(home := Home(tmp_path))
    ensure_tokens(home)
    return partial(Tokens, home.secrets)
