import os

import fsspec
import pytest

from support.s3 import S3, Bucket, foreign


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def bucket(s3, monkeypatch):
    """Ask for it before `site`, which copies the environment."""
    for key in foreign(os.environ):
        monkeypatch.delenv(key)
    for key, value in s3.env.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3.endpoint})
    bucket = Bucket(s3)
    yield bucket
    bucket.unblock()
