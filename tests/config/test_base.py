import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.config.base import get_literal_values, load_yaml, validate_config
from t2t_mtl.config.settings import Precision


def test_load_yaml_keeps_scalars_as_strings(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("labels: [no, yes, None, 'null', 007, 1.10]\nlimit: null")
    assert load_yaml(path) == {"labels": ["no", "yes", "None", "null", "007", "1.10"], "limit": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_yaml_reads_windows_encodings(encoding, tmp_path):
    path = tmp_path / "file.yaml"
    path.write_bytes("\r\nlabel: Señor  \r\n".encode(encoding))
    assert load_yaml(path) == {"label": "Señor"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"steps: 1\nlr: 2\nsteps: 3", "line 3 .* 'steps' occurs twice"),
        (b"a: 1\nb: [1", "line 2 is not valid YAML"),
        (b"", "must contain lines"),
        ("label: Señor".encode("cp1252"), "not UTF-8"),
    ],
)
def test_load_yaml_reports_cause_of_invalid_file(content, expected_message, tmp_path):
    path = tmp_path / "file.yaml"
    path.write_bytes(content)
    with pytest.raises(UserError, match=expected_message):
        load_yaml(path)


def test_load_yaml_does_not_execute_tags(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("a: !!python/object/apply:os.mkdir [created]")
    assert load_yaml(path) == {"a": ["created"]}
    assert not (tmp_path / "created").exists()


def test_validate_config_reports_every_invalid_value():
    expected_message = "run.yaml: 'tasks' is required. 'steps' should be .* 'stepz' .* Did you mean steps"
    with pytest.raises(UserError, match=expected_message):
        validate_config(TrainConfig, {"steps": 0, "stepz": 1}, "run.yaml")


def test_get_literal_values_reads_type_alias():
    assert get_literal_values(Precision) == ("auto", "fp32", "bf16")


def test_load_yaml_rejects_oversized_file(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("labels:\n" + "- a\n" * 300_000)
    with pytest.raises(UserError, match="larger than the limit of 1,000,000 bytes"):
        load_yaml(path)


def test_load_yaml_expands_aliases_only_within_the_limit(tmp_path):
    lines = ["a0: &a0 [x]"] + [f"a{depth + 1}: &a{depth + 1} [*a{depth}, *a{depth}]" for depth in range(60)]
    path = tmp_path / "file.yaml"
    path.write_text("\n".join(lines[:2]))
    assert load_yaml(path)["a1"] == [["x"], ["x"]]
    path.write_text("\n".join(lines))
    with pytest.raises(UserError, match="expand to more than 1,000,000 characters"):
        load_yaml(path)


def test_validate_config_keeps_message_short():
    values = {"tasks": ["a"], "x" * 100_000: 1} | {f"unknown{index}": 1 for index in range(100)}
    with pytest.raises(UserError, match="There are 96 more errors") as error:
        validate_config(TrainConfig, values, "run.yaml")
    assert len(str(error.value)) < 6500
