import pytest

from t2t_mtl import UserError
from t2t_mtl.data.registry import list_builtin_files, load_definitions, resolve_tasks
from tests.support.datasets import write_parquet_task

COLUMNS = {"text": ["a", "b"], "label": [0, 1]}


def test_builtin_files_are_valid_and_named_by_path():
    builtin_files = list_builtin_files()
    assert "glue/wnli" in builtin_files
    for name, path in builtin_files.items():
        definitions = load_definitions(path)
        definition = definitions[0] if isinstance(definitions, list) else definitions
        assert definition.name == name


def test_resolve_tasks_expands_glue_suite_without_duplicates():
    names = [task.name.removeprefix("glue/") for task in resolve_tasks(["GLUE", "glue/rte"])]
    assert names == ["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "mnli-mm", "qnli", "rte"]


@pytest.mark.parametrize(
    ("name", "expected_suggestion"),
    [("rte", "glue/rte"), ("glue/sst-2", "glue/sst2"), ("tabluar", "tabular")],
)
def test_resolve_tasks_suggests_closest_name(name, expected_suggestion):
    with pytest.raises(UserError, match=f"Did you mean {expected_suggestion}"):
        resolve_tasks([name])


def test_resolve_tasks_resolves_members_relative_to_suite_file(tmp_path):
    write_parquet_task(tmp_path / "project", COLUMNS)
    (tmp_path / "project/suite.yaml").write_text("name: project\ntasks: [custom.yaml, demo/mood]")
    assert [task.name for task in resolve_tasks(["project/suite.yaml"])] == ["custom", "demo/mood"]


def test_resolve_tasks_accepts_uppercase_kind_empty_keys_and_bare_grid(tmp_path):
    labels = {"low": 0, "high": 1, "step": 0.5}
    overrides = {"kind": "REGRESSION", "description": None, "metrics": None, "labels": labels}
    [task] = resolve_tasks([write_parquet_task(tmp_path, COLUMNS, **overrides)])
    assert (task.kind, task.description, task.labels["default"].step) == ("regression", "", 0.5)


def test_resolve_tasks_rejects_recursive_suite(tmp_path):
    (tmp_path / "loop.yaml").write_text("name: loop\ntasks: [loop.yaml]")
    with pytest.raises(UserError, match="includes itself"):
        resolve_tasks(["loop.yaml"])


def test_resolve_tasks_rejects_conflicting_names(tmp_path):
    with pytest.raises(UserError, match="Two different tasks are called glue/rte"):
        resolve_tasks(["glue", write_parquet_task(tmp_path, COLUMNS, name="glue/rte")])


def test_resolve_tasks_does_not_execute_yaml_tags(tmp_path):
    side_effect_path = tmp_path / "created"
    task_path = tmp_path / "task.yaml"
    task_path.write_text(f'name: !!python/object/apply:os.mkdir ["{side_effect_path}"]\nkind: span')
    with pytest.raises(UserError, match="'name' should be a valid string"):
        resolve_tasks([str(task_path)])
    assert not side_effect_path.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inputs": ["text", "label"]}, "the target 'label' is also an input"),
        ({"prompts": {"default": "{txt}"}}, "prompts.default uses 'txt'"),
        ({"prompts": {"default": "{text.__class__}"}}, "not among the inputs"),
        ({"prompts": {"default": "{text!r}"}}, "only a column name"),
        ({"prompts": {"default": "{text"}}, "prompts.default"),
        ({"prompts": "Route this: {{text}}"}, r"prompts.default uses no input.*as in \{text\}"),
        ({"inputs": [f"x{index}" for index in range(2001)]}, "2,001 columns, and the limit is 2,000"),
        ({"labels": ["a", "b" * 1001]}, "1,000 characters in one"),
        ({"labels": {"default": ["a", "b"], "words": {"0": "x", "1": "y"}}}, "Only the default is a mapping"),
        ({"labels": {"default": ["a", "a"]}}, "all different"),
        ({"labels": {"default": ["a", "b"], "more": ["a", "b", "c"]}}, "each of the 2 classes"),
        ({"kind": "regression"}, "low, high and step"),
        (
            {"kind": "regression", "labels": {"default": {"low": 0, "high": 1, "step": 0.3}}},
            "integer number of steps",
        ),
        ({"metrics": ["acuracy"]}, "Did you mean accuracy"),
        ({"metrics": ["rmse"]}, "not a classification metric"),
        ({"lables": {}}, "Did you mean labels"),
        ({"batch_share": 0}, "'batch_share' should be greater than 0"),
    ],
)
def test_resolve_tasks_rejects_invalid_task_file(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        resolve_tasks([write_parquet_task(tmp_path, COLUMNS, **overrides)])
