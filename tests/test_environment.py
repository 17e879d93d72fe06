import pytest

from t2t_mtl import UserError
from t2t_mtl.environment import read_integer_variable, require_single_process


@pytest.mark.parametrize(("value", "expected_value"), [("", None), ("0", 0), ("12", 12)])
def test_read_integer_variable_parses_value(value, expected_value, monkeypatch):
    monkeypatch.setenv("T2T_MTL_TIMEOUT", value)
    assert read_integer_variable("T2T_MTL_TIMEOUT") == expected_value


def test_read_integer_variable_rejects_other_text(monkeypatch):
    monkeypatch.setenv("T2T_MTL_TIMEOUT", "1.5")
    with pytest.raises(UserError, match=r"T2T_MTL_TIMEOUT is '1\.5'"):
        read_integer_variable("T2T_MTL_TIMEOUT")


def test_require_single_process_rejects_launcher(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"WORLD_SIZE=2.*sweep"):
        require_single_process("sweep")
