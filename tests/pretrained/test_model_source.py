import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

import t2t_mtl
from t2t_mtl import UserError
from t2t_mtl.models.backbones.loading import load_seq2seq_model
from t2t_mtl.pretrained.architectures import MODEL_TYPE_TABLE_NAMES, list_model_types
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source
from tests.support.mock_hub import serve_mock_hub, set_offline
from tests.support.models import save_tiny_model


def build_source(config):
    return ModelSource("checkpoint", config, revision=None, directory=Path())


@pytest.mark.parametrize(
    ("config", "expected_hidden_size", "expected_layer_count"),
    [
        ({"model_type": "t5"}, 512, 6),
        ({"model_type": "t5", "d_model": 768, "num_layers": 12}, 768, 12),
        ({"model_type": "bart", "d_model": 1024, "encoder_layers": 3}, 1024, 3),
        ({"model_type": "bert", "hidden_size": 128, "num_hidden_layers": 2}, 128, 2),
    ],
)
def test_model_source_reads_dimensions_of_any_architecture(
    config, expected_hidden_size, expected_layer_count
):
    source = build_source(config)
    assert source.hidden_size == expected_hidden_size
    assert source.layer_count == expected_layer_count


def test_model_source_applies_t5_defaults_only_to_t5():
    with pytest.raises(UserError, match="none of the keys d_model, hidden_size"):
        _ = build_source({"model_type": "bert"}).hidden_size


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "mt5"}, "encoder-decoder"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "bart", "is_encoder_decoder": False, "is_decoder": True}, "decoder-only"),
        ({"model_type": "bert"}, "encoder-only"),
        ({"model_type": "bert", "is_decoder": True}, "decoder-only"),
        ({"model_type": "gpt2"}, "decoder-only"),
    ],
)
def test_architecture_follows_from_the_config(config, expected):
    assert build_source(config).architecture == expected


@pytest.mark.parametrize(("architecture", "table_name"), MODEL_TYPE_TABLE_NAMES.items())
def test_model_types_equal_those_of_transformers(architecture, table_name):
    assert list_model_types(architecture) == set(getattr(modeling_auto, table_name))


@pytest.mark.parametrize(
    ("file_name", "config", "message"),
    [
        ("config.json", {"model_type": "wav2vec2"}, "'wav2vec2' model, which is not supported"),
        ("config.json", {"model_type": "whisper", "is_encoder_decoder": True}, "not supported"),
        ("config.json", {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never run"),
        ("config.json", {"model_type": "llama", "quantization_config": {"bits": 4}}, "is quantized"),
        ("adapter_config.json", {"peft_type": "PREFIX_TUNING"}, "only LORA adapters"),
        (
            "adapter_config.json",
            {"peft_type": "LORA", "base_model_name_or_path": "./absent"},
            "base_model_name",
        ),
    ],
)
def test_resolve_model_source_rejects_an_unsupported_checkpoint(file_name, config, message, tmp_path):
    (tmp_path / file_name).write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        resolve_model_source(str(tmp_path))


def test_loading_runs_no_code_of_a_checkpoint(tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    (directory / "custom.py").write_text("raise SystemExit('The code of the checkpoint ran.')")
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForSeq2SeqLM": "custom.Model"}
    (directory / "config.json").write_text(json.dumps(config))
    assert type(load_seq2seq_model(resolve_model_source(str(directory)))).__module__.startswith(
        "transformers."
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path / "cache", monkeypatch) as mock_hub:
        yield mock_hub


@pytest.fixture
def pickled_directory(tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    return directory


def test_pickled_model_is_downloaded_once_and_not_converted(hub, pickled_directory, monkeypatch):
    conversions = []
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda *call, **_: conversions.append(call)
    )
    hub.publish_directory("owner/model", pickled_directory)
    model = load_seq2seq_model(resolve_model_source("owner/model"))
    assert torch.equal(
        model.shared.weight, torch.load(pickled_directory / "pytorch_model.bin")["shared.weight"]
    )
    assert not conversions
    assert not [path for path in hub.requested_paths if "safetensors" in path or "discussions" in path]
    hub.requested_paths.clear()
    load_seq2seq_model(resolve_model_source("owner/model"))
    assert hub.requested_paths == []


def test_revision_selects_a_commit(hub, tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    commits = {}
    for revision, layer_count in {"old": 1, "main": 2}.items():
        (directory / "config.json").write_text(json.dumps({"model_type": "t5", "num_layers": layer_count}))
        commits[revision] = hub.publish_directory("owner/model", directory, revision)
    assert resolve_model_source("owner/model").layer_count == 2
    for revision in ("old", commits["old"]):
        source = resolve_model_source("owner/model", revision)
        assert (source.revision, source.layer_count) == (commits["old"], 1)
    with pytest.raises(UserError, match="no such revision"):
        resolve_model_source("owner/model", "absent")
    with pytest.raises(UserError, match="Remove --model-revision"):
        resolve_model_source(str(directory), "old")


def test_cache_without_a_file_list_works_offline(hub, pickled_directory, tmp_path, monkeypatch):
    commit = hub.publish_directory("owner/model", pickled_directory)
    resolve_model_source("owner/model").fetch_weights()
    [tree_directory] = (tmp_path / "cache").rglob("trees")
    shutil.rmtree(tree_directory)
    set_offline(monkeypatch, is_offline=True)
    for revision in (None, commit):
        assert (resolve_model_source("owner/model", revision).fetch_weights() / "pytorch_model.bin").is_file()


def test_resolve_model_source_imports_neither_torch_nor_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    script = (
        "import sys\n"
        "from t2t_mtl.pretrained.model_source import resolve_model_source\n"
        "resolve_model_source(sys.argv[1])\n"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    package_parent = Path(t2t_mtl.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=package_parent, text=True)
    assert output.strip() == "[]"
