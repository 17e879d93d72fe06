"""The `text-to-text`, `decoders` and `heads` families, built from settings and tasks."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, T5EncoderModel

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, UserError
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.batch import NO_ANSWER, UNALIGNED
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.micro_batch import MicroBatch, Segment
from t2t_mtl.training.train_step import TrainStep, compute_gradients
from tests.support.models import T5_VARIANTS, pad_token_rows, save_tiny_model
from tests.support.run_files import read_predictions
from tests.support.span_task import write_span_task

FAMILIES = ["text-to-text", "decoders", "heads"]
REAL_CHECKPOINTS = [
    pytest.param(name, marks=[pytest.mark.network, pytest.mark.slow])
    for name in ("google-t5/t5-small", "google/flan-t5-small")
]


def build_runtime_and_loader(**settings):
    config = TrainConfig(**{"precision": "fp32", "steps": 12, "batch_size": 4} | settings)
    runtime = build_runtime(prepare_tasks(config, ["train"]))
    return runtime, TrainLoader(runtime.tasks, runtime.config, runtime.featurizer)


@pytest.mark.parametrize("variant", [*T5_VARIANTS, *REAL_CHECKPOINTS])
@torch.no_grad()
def test_task_decoders_are_independent_copies_with_the_source_logits(
    variant, glue_directory, tmp_path, monkeypatch
):
    source = variant
    if variant in T5_VARIANTS:
        source = save_tiny_model(tmp_path / "model", variant, extra_embedding_count=9)
    runtime, loader = build_runtime_and_loader(
        tasks=["glue/rte", "glue/sst2"], family="decoders", model=source, data_dir=glue_directory
    )
    model = runtime.model
    batch = loader.get_batch(1)
    input_ids = pad_token_rows(batch.inputs)
    labels = pad_token_rows(batch.targets, -100)
    plain_model = AutoModelForSeq2SeqLM.from_pretrained(source)
    expected = plain_model(input_ids, input_ids != 0, labels=labels).logits[labels != -100]
    kernels = runtime.engine.kernels
    recorded_logits = []

    def record_logits(logits, target_ids):
        recorded_logits.append(logits)
        return logits.new_zeros(len(target_ids))

    monkeypatch.setattr(kernels, "compute_cross_entropy", record_logits)
    for decoder in model.get_decoders():
        decoder(runtime.engine.encode_inputs(batch.inputs), PackedTensor.from_ragged(batch.targets, kernels))
    assert len(recorded_logits) == 2
    original_size = runtime.featurizer.tokenizer.original_vocabulary_size
    for logits in recorded_logits:
        torch.testing.assert_close(
            logits[:, :original_size], expected[:, :original_size], rtol=1e-4, atol=2e-4
        )
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert len(set(addresses)) == len(addresses)
    other_parameters = {*model.get_task_parameters(1), *model.encoder.parameters()}
    assert other_parameters.isdisjoint(model.get_task_parameters(0))


@pytest.mark.parametrize("family", ["text-to-text", "decoders"])
def test_reset_decoder_reinitializes_only_the_decoder_stack(family, base_settings):
    def build_weights(**overrides):
        runtime, _ = build_runtime_and_loader(**base_settings, family=family, **overrides)
        return dict(runtime.model.named_parameters())

    pretrained = build_weights()
    reset = build_weights(reset_decoder=True, seed=7)
    changed_names = {name for name in pretrained if not torch.equal(pretrained[name], reset[name])}
    assert changed_names == {name for name in pretrained if "decoder.stack" in name}
    torch.testing.assert_close(build_weights(reset_decoder=True, seed=7), reset, rtol=0, atol=0)
    reset_with_other_seed = build_weights(reset_decoder=True, seed=1)
    assert any(not torch.equal(reset[name], reset_with_other_seed[name]) for name in reset)


def compute_span_loss(head, states, context_span, answer_span):
    context_start, context_end = context_span
    answer_start, answer_end = answer_span
    if answer_start == UNALIGNED:
        return torch.tensor(0.0)
    is_absent = torch.tensor(int(answer_start == NO_ANSWER))
    loss = functional.cross_entropy(head.no_answer(states.mean(0)), is_absent)
    if is_absent:
        return loss
    start_scores, end_scores = head.linear(states[context_start : context_end + 1]).log_softmax(0).T
    return loss - start_scores[answer_start - context_start] - end_scores[answer_end - context_start]


def test_linear_head_losses_match_those_on_a_transformers_encoder(base_settings, tmp_path):
    tasks = ["glue/mnli", "glue/stsb", write_span_task(base_settings["data_dir"])]
    runtime, loader = build_runtime_and_loader(
        **base_settings | {"tasks": tasks}, family="heads", batch_size=6, max_input_tokens=70
    )
    model = runtime.model
    model.save_pretrained(tmp_path / "saved")
    encoder = T5EncoderModel.from_pretrained(tmp_path / "saved")
    classifier, regressor, span_head = model.get_heads()
    batch = loader.get_batch(1).select_rows(np.random.default_rng(0).permutation(18))
    similarities = runtime.tasks[1].splits["train"].targets
    expected = []
    for row, token_ids in enumerate(batch.inputs.tolist()):
        states = encoder(torch.tensor([token_ids])).last_hidden_state[0]
        target_value = batch.target_values[row]
        head = model.get_head(batch.task_indices[row])
        if head is classifier:
            expected.append(-classifier.linear(states.mean(0)).log_softmax(0)[int(target_value)])
        elif head is regressor:
            standardized = (target_value - similarities.mean()) / similarities.std()
            expected.append((regressor.linear(states.mean(0))[0] - standardized) ** 2)
        else:
            expected.append(
                compute_span_loss(span_head, states, batch.context_spans[row], batch.answer_spans[row])
            )
    kernels = runtime.engine.kernels
    [route] = np.unique(model.assign_routes(batch)).tolist()
    segment = Segment.from_batch(batch, kernels, route)
    losses = model(MicroBatch(PackedTensor.from_ragged(batch.inputs, kernels), [segment]))
    torch.testing.assert_close(losses, torch.stack(expected).float(), rtol=1e-4, atol=1e-5)
    assert sorted(model.count_loss_terms(batch)[batch.task_indices == 2]) == [0, 0, 1, 3, 3, 3]
    assert loader.summary["custom"]["unaligned"] == 2 * 12


@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_does_not_depend_on_micro_batch_tokens(family, base_settings):
    gradients = []
    for token_budget in (1, 10**6):
        runtime, loader = build_runtime_and_loader(
            **base_settings, family=family, micro_batch_tokens=token_budget
        )
        compute_gradients(runtime.engine, loader.get_batch(1), loader.loss_weights)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in runtime.model.parameters()]))
    accumulated, expected = gradients
    assert (accumulated - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("family", "head_learning_rate"), [("heads", 1e-2), ("decoders", 1e-3)])
def test_step_scales_the_rate_of_linear_heads_and_skips_an_idle_head(
    family, head_learning_rate, base_settings
):
    runtime, loader = build_runtime_and_loader(**base_settings, family=family, weight_decay=0.01)
    train_step = TrainStep(runtime.engine, loader.loss_weights, runtime.config)

    def copy_head_weights():
        return [torch.nn.utils.parameters_to_vector(head.parameters()) for head in runtime.model.get_heads()]

    def measure_head_updates(batch):
        previous_weights = copy_head_weights()
        train_step.run_step(batch, 1e-3)
        pairs = zip(copy_head_weights(), previous_weights, strict=True)
        return [(current - previous).abs().max().item() for current, previous in pairs]

    assert measure_head_updates(loader.get_batch(1)) == pytest.approx([head_learning_rate] * 3, rel=0.06)
    batch = loader.get_batch(2)
    updates = measure_head_updates(batch.select_rows(np.flatnonzero(batch.task_indices != 1)))
    assert [update > 0 for update in updates] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["heads", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("text-to-text", "decoders"))],
)
def test_decanlp_trains_and_its_saved_model_reproduces_the_predictions(
    family, reference_directory, model_directory
):
    settings = {"eval_limit": 3, "eval_splits": ["test"], "precision": "fp32"}
    config = TrainConfig(
        tasks=["decanlp"],
        family=family,
        model=model_directory,
        data_dir=reference_directory / "data",
        steps=2,
        batch_size=2,
        eval_every=0,
        **settings,
    )
    run = t2t_mtl.train(config)
    scores = run.scores["test"]
    primary_metrics = [next(iter(task_scores)) for task_scores in scores.values()]
    assert primary_metrics == ["nf1", "bleu", "rouge", "em", "em", "nf1", "cf1", "dsem", "lfem", "em"]
    # The sample of WOZ is one whole dialogue.
    assert [task_scores["n"] for task_scores in scores.values()] == [3] * 7 + [5] + [3] * 2
    decascore = sum(next(iter(task_scores.values())) for task_scores in scores.values())
    assert run.evaluation["totals"] == {"test": {"decascore": pytest.approx(decascore)}}
    # The last seven tasks, in reverse order.
    partial_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, tasks=list(scores)[:2:-1], **settings))
    assert partial_run.evaluation["totals"] == {}
    expected_predictions = sorted(map(str, read_predictions(run.path)[9:]))
    assert sorted(map(str, read_predictions(partial_run.path))) == expected_predictions


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scoring"), [("heads", "greedy"), ("decoders", "rank")])
def test_saved_model_serves_only_its_trained_tasks_and_family(family, scoring, base_settings):
    run = t2t_mtl.train(TrainConfig(**base_settings, family=family, steps=3, scoring=scoring))
    reloaded_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, precision="fp32"))
    assert read_predictions(reloaded_run.path) == read_predictions(run.path)
    single_task_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, tasks=["glue/mnli-mm"]))
    assert single_task_run.scores["test"]["glue/mnli-mm"]["n"] == 1
    with pytest.raises(UserError, match="has no head for glue/rte"):
        t2t_mtl.evaluate(EvaluateConfig(model=run.path, tasks=["glue/rte"]))
    with pytest.raises(UserError, match=f"Pass --family {family}"):
        t2t_mtl.evaluate(EvaluateConfig(model=run.path, family="text-to-text"))
