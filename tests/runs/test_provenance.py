import t2t_mtl
from t2t_mtl.runs import provenance


def test_library_versions_omit_missing_library(monkeypatch):
    monkeypatch.setattr(provenance, "_LIBRARY_NAMES", ("numpy", "library-that-is-not-installed"))
    versions = provenance.get_library_versions()
    assert list(versions) == ["python", "t2t-mtl", "numpy"]
    assert versions["t2t-mtl"] == t2t_mtl.__version__
