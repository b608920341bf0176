import gc


def pytest_collection_finish():
    # The test modules import millions of objects, which each collection would walk again.
    gc.freeze()
