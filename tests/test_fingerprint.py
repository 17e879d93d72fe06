import hashlib

from t2t_mtl.fingerprint import compute_file_digest, compute_fingerprint, compute_sha256


def test_fingerprint_hashes_canonical_json():
    expected_hash = hashlib.sha256(b'{"a":{"c":null,"d":[2,1]},"b":1}').hexdigest()[:16]
    assert compute_fingerprint({"b": 1, "a": {"d": [2, 1], "c": None}}) == expected_hash


def test_sha256_hashes_concatenated_chunks():
    assert compute_sha256("é", b"\x00", length=8) == hashlib.sha256(b"\xc3\xa9\x00").hexdigest()[:8]


def test_file_digest_hashes_content(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    assert compute_file_digest(tmp_path / "file") == hashlib.sha256(b"content").digest()
