"""Plain transformers doing the same work as t2t-mtl, on the same tokens and from the same weights."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchjd.aggregation import PCGrad
from transformers import AutoModelForSeq2SeqLM, AutoModelForTextEncoding

from t2t_mtl.commands.runtime import Runtime
from t2t_mtl.data.batch import Batch
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from t2t_mtl.models.families.task_heads import TaskDecodersModel
from t2t_mtl.models.families.text_to_text import TextToTextModel
from t2t_mtl.models.heads.pooled import ClassificationHead, RegressionHead
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.ragged import RaggedArray

PAD_TOKEN_ID = 0
IGNORED_LABEL = -100
HEAD_LEARNING_RATE_FACTOR = 10
MAX_GRADIENT_NORM = 5.0


def load_peer_model(
    model_name: str, device: torch.device, attention: str | None = None, dtype: torch.dtype = torch.float32
) -> Any:
    with suppress_transformers_logging():
        model = AutoModelForSeq2SeqLM.from_pretrained(
            model_name, dropout_rate=0.0, attn_implementation=attention, dtype=dtype
        )
    return model.to(device)


def pad_rows(rows: RaggedArray, padding_value: int, device: torch.device) -> Tensor:
    """Return `[row_count, max_length]` token ids."""
    token_ids = np.full((len(rows), rows.lengths.max()), padding_value)
    token_ids[np.arange(token_ids.shape[1]) < rows.lengths[:, None]] = rows.values
    return torch.from_numpy(token_ids).to(device)


def split_into_batches(row_indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [row_indices[start : start + batch_size] for start in range(0, len(row_indices), batch_size)]


def group_rows_by_task(batch: Batch) -> dict[int, np.ndarray]:
    """Return the row indices of each task index that `batch` contains."""
    task_indices = np.unique(batch.task_indices).tolist()
    return {task_index: np.flatnonzero(batch.task_indices == task_index) for task_index in task_indices}


def _compute_sequence_losses(model: Any, targets: RaggedArray, **encoder_arguments: Any) -> Tensor:
    """Return the `[row_count]` sums of the token losses."""
    labels = pad_rows(targets, IGNORED_LABEL, model.device)
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(labels)
    logits = model(**encoder_arguments, decoder_input_ids=decoder_input_ids, use_cache=False).logits
    token_losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return token_losses.view_as(labels).sum(1)


class TextToTextPeer(nn.Module):
    def __init__(self, model: Any):
        super().__init__()
        self.model = model

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return batch.targets.lengths

    def forward(self, batch: Batch) -> Tensor:
        input_ids = pad_rows(batch.inputs, PAD_TOKEN_ID, self.model.device)
        return _compute_sequence_losses(
            self.model, batch.targets, input_ids=input_ids, attention_mask=input_ids != PAD_TOKEN_ID
        )


class HeadsPeer(nn.Module):
    """transformers' encoder, mean pooling, and a linear layer per task. Tasks share the encoder pass."""

    def __init__(self, encoder: Any, heads: nn.ModuleList):
        super().__init__()
        if not all(isinstance(head, ClassificationHead | RegressionHead) for head in heads):
            raise SystemExit("The heads peer supports only classification and regression tasks.")
        self.encoder = encoder
        self.heads = heads

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch))

    def forward(self, batch: Batch) -> Tensor:
        device = self.encoder.device
        input_ids = pad_rows(batch.inputs, PAD_TOKEN_ID, device)
        attention_mask = input_ids != PAD_TOKEN_ID
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        pooled = (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        losses = torch.zeros(len(batch), device=device)
        for task_index, rows in group_rows_by_task(batch).items():
            head = self.heads[task_index]
            outputs = head.linear(pooled[rows])
            targets = torch.from_numpy(batch.target_values[rows]).to(device)
            if isinstance(head, RegressionHead):
                standardized = (targets - head.target_mean) / head.target_scale
                losses[rows] = (outputs[:, 0] - standardized.float()).square()
            else:
                losses[rows] = functional.cross_entropy(outputs, targets.long(), reduction="none")
        return losses


class DecodersPeer(nn.Module):
    """A T5 for each task, all with one encoder. Tasks share the encoder pass."""

    def __init__(self, encoder: Any, task_models: list[Any]):
        super().__init__()
        self.encoder = encoder
        self.task_models = nn.ModuleList(task_models)
        for model in task_models:
            model.encoder = encoder

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return batch.targets.lengths

    def forward(self, batch: Batch) -> Tensor:
        input_ids = pad_rows(batch.inputs, PAD_TOKEN_ID, self.encoder.device)
        attention_mask = input_ids != PAD_TOKEN_ID
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        losses = torch.zeros(len(batch), device=states.device)
        for task_index, rows in group_rows_by_task(batch).items():
            losses[rows] = _compute_sequence_losses(
                self.task_models[task_index],
                batch.targets.select_rows(rows),
                encoder_outputs=(states[rows],),
                attention_mask=attention_mask[rows],
            )
        return losses


def copy_to_transformers(runtime: Runtime, attention: str | None) -> nn.Module:
    """Return the peer of `runtime.model` on its device, with the same initial weights."""
    model = runtime.model
    if isinstance(model, TextToTextModel):
        peer = TextToTextPeer(_export_model(model, AutoModelForSeq2SeqLM, attention))
    elif isinstance(model, TaskDecodersModel):
        encoder = _export_model(model, AutoModelForTextEncoding, attention).encoder
        task_models = [_export_task_model(runtime, head.decoder, attention) for head in model.heads]
        peer = DecodersPeer(encoder, task_models)
    else:
        peer = HeadsPeer(_export_model(model, AutoModelForTextEncoding, attention), model.heads)
    return peer.to(runtime.context.device)


def _export_model(model: Any, auto_class: Any, attention: str | None) -> Any:
    with tempfile.TemporaryDirectory() as directory, suppress_transformers_logging():
        model.save_pretrained(Path(directory))
        exported = auto_class.from_pretrained(directory, dropout_rate=0.0, attn_implementation=attention)
        # The parameters are mapped from a file that is about to be deleted.
        for parameter in exported.parameters():
            parameter.data = parameter.data.clone()
    return exported


def _export_task_model(runtime: Runtime, decoder: Any, attention: str | None) -> Any:
    backbone = T5Backbone(decoder.architecture)
    backbone.encoder = runtime.model.encoder
    backbone.decoder = decoder
    model = TextToTextModel(backbone, runtime.model.tokenizer, runtime.source)
    return _export_model(model, AutoModelForSeq2SeqLM, attention)


def compile_blocks(model: nn.Module) -> None:
    """Compile each block separately, which takes a fraction of the time that the whole model does."""
    torch._dynamo.config.recompile_limit = 64
    for module in model.modules():
        if type(module).__name__ == "T5Block":
            module.compile(dynamic=True)


class TrainingPeer:
    """AdamW on the sum of the task losses."""

    def __init__(
        self,
        model: Any,
        loss_weights: np.ndarray,
        learning_rate: float,
        *,
        use_bf16: bool,
        micro_batch_size: int | None,
    ):
        """With `micro_batch_size`, sort the rows by length and fuse AdamW. Without, run a pass per task."""
        self.model = model.train()
        self.device = next(model.parameters()).device
        self.loss_weights = loss_weights
        self.use_bf16 = use_bf16
        self.micro_batch_size = micro_batch_size
        head_parameters = list(model.heads.parameters()) if isinstance(model, HeadsPeer) else []
        head_ids = {id(parameter) for parameter in head_parameters}
        groups = [
            {"params": [parameter for parameter in model.parameters() if id(parameter) not in head_ids]},
            {"params": head_parameters, "lr": HEAD_LEARNING_RATE_FACTOR * learning_rate},
        ]
        fused = True if micro_batch_size else None
        self.optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=0, fused=fused)

    def run_step(self, batch: Batch) -> float:
        """Update the weights, and return the sum of the unweighted task losses."""
        term_counts = np.bincount(batch.task_indices, self.model.count_loss_terms(batch))
        example_scales = 1 / term_counts[batch.task_indices]
        example_weights = self.loss_weights[batch.task_indices]
        total_loss = torch.zeros((), device=self.device)
        # One autocast context, so that the peer too casts its weights once per step.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bf16):
            for rows in self._split_micro_batches(batch):
                losses = self.model(batch.select_rows(rows))
                losses = losses * torch.from_numpy(example_scales[rows]).to(total_loss)
                with torch.autocast(self.device.type, enabled=False):
                    losses.backward(torch.from_numpy(example_weights[rows]).to(total_loss))
                total_loss += losses.detach().sum()
        self.update_weights()
        return total_loss.item()

    def _split_micro_batches(self, batch: Batch) -> list[np.ndarray]:
        if not self.micro_batch_size:
            return list(group_rows_by_task(batch).values())
        sort_keys = [batch.token_counts]
        # Micro-batches of mixed tasks would run every task's decoder on a row or two.
        if isinstance(self.model, DecodersPeer):
            sort_keys.append(batch.task_indices)
        return split_into_batches(np.lexsort(sort_keys), self.micro_batch_size)

    def update_weights(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class PcgradPeer(TrainingPeer):
    """A pass per task into one Jacobian, which avoids TorchJD's batched backward, then TorchJD's PCGrad."""

    def __init__(self, model: Any, loss_weights: np.ndarray, learning_rate: float, *, use_bf16: bool):
        # Any `micro_batch_size` selects the fused optimizer.
        super().__init__(model, loss_weights, learning_rate, use_bf16=use_bf16, micro_batch_size=1)
        self.parameters = list(model.parameters())
        self.parameter_sizes = [parameter.numel() for parameter in self.parameters]
        self.jacobian = self.parameters[0].new_zeros(len(loss_weights), sum(self.parameter_sizes))

    def run_step(self, batch: Batch) -> float:
        total_loss = 0.0
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bf16):
            for task_index, rows in group_rows_by_task(batch).items():
                task_batch = batch.select_rows(rows)
                loss = self.model(task_batch).sum() / self.model.count_loss_terms(task_batch).sum()
                gradients = _compute_gradients(loss * self.loss_weights[task_index], self.parameters)
                torch.cat([gradient.flatten() for gradient in gradients], out=self.jacobian[task_index])
                total_loss += loss.item()
        gradients = PCGrad()(self.jacobian).split(self.parameter_sizes)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
        self.update_weights()
        return total_loss


def _compute_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with torch.autocast(loss.device.type, enabled=False):
        return torch.autograd.grad(loss, parameters)


def measure_conflict(
    peer: TextToTextPeer, samples: list[Batch], batch_counts: np.ndarray, *, use_bf16: bool
) -> tuple[Tensor, Tensor]:
    """Apply the paper's method to the encoder's matrices, with `batch_counts` small batches per task.

    Returns the Gram matrix of the mean gradients, and each task's mean squared norm of a batch's gradient.
    """
    matrices = [parameter for parameter in peer.model.encoder.block.parameters() if parameter.ndim == 2]
    mean_gradients = []
    squared_norms = matrices[0].new_zeros(len(samples))
    with torch.autocast(squared_norms.device.type, torch.bfloat16, enabled=use_bf16):
        for task_index, (sample, batch_count) in enumerate(zip(samples, batch_counts.tolist(), strict=True)):
            mean_gradient = [torch.zeros_like(matrix) for matrix in matrices]
            example_weight = batch_count / peer.count_loss_terms(sample).sum()
            for rows in np.split(np.arange(len(sample)), batch_count):
                loss = peer(sample.select_rows(rows)).sum() * example_weight
                gradients = _compute_gradients(loss, matrices)
                torch._foreach_add_(mean_gradient, gradients, alpha=1 / batch_count)
                norms = torch.stack(torch._foreach_norm(gradients))
                squared_norms[task_index] += norms.square().sum() / batch_count
            mean_gradients.append(mean_gradient)
    jacobians = (torch.stack(by_task).flatten(1) for by_task in zip(*mean_gradients, strict=True))
    return sum(jacobian @ jacobian.T for jacobian in jacobians), squared_norms


@torch.inference_mode()
def generate_sorted(model: Any, inputs: RaggedArray, batch_size: int, **options: Any) -> list[list[int]]:
    """Call `generate` on batches of similar length, and return the token ids in the order of `inputs`."""
    outputs: dict[int, list[int]] = {}
    for rows in split_into_batches(np.argsort(inputs.lengths), batch_size):
        input_ids = pad_rows(inputs.select_rows(rows), PAD_TOKEN_ID, model.device)
        output_ids = model.generate(
            input_ids, attention_mask=input_ids != PAD_TOKEN_ID, do_sample=False, **options
        )
        outputs.update(zip(rows.tolist(), output_ids.tolist(), strict=True))
    return [outputs[row] for row in range(len(inputs))]


class CTranslate2Peer:
    def __init__(self, model_name: str, device: torch.device):
        import ctranslate2  # Not a dependency of the project.

        with tempfile.TemporaryDirectory() as directory, suppress_transformers_logging():
            ctranslate2.converters.TransformersConverter(model_name).convert(directory, force=True)
            self.pieces = json.loads(Path(directory, "shared_vocabulary.json").read_bytes())
            self.translator = ctranslate2.Translator(
                directory, device.type, compute_type="int8", intra_threads=torch.get_num_threads()
            )
        self.token_ids = {piece: token_id for token_id, piece in enumerate(self.pieces)}

    def generate_sorted(
        self,
        inputs: RaggedArray,
        batch_size: int,
        *,
        max_new_tokens: int,
        num_beams: int,
        length_penalty: float = 1,
    ) -> list[list[int]]:
        results = self.translator.translate_batch(
            [[self.pieces[token_id] for token_id in row] for row in inputs.tolist()],
            max_batch_size=batch_size,
            beam_size=num_beams,
            length_penalty=length_penalty,
            max_decoding_length=max_new_tokens,
        )
        return [[self.token_ids[piece] for piece in result.hypotheses[0]] for result in results]
