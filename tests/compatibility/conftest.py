import tarfile

import pytest
from recorded_cases import ARCHIVE

pytest.register_assert_rewrite("replay")


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def inside_archive(extracted_archive, monkeypatch):
    """The recorded runs name their models and data by relative paths."""
    monkeypatch.chdir(extracted_archive)
