import uuid

import pytest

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
