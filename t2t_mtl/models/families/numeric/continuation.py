"""Initializing a numeric model from a trained one, whose tasks it keeps."""

import torch

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.features.numeric_schema import NumericSchema
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.models.families.numeric.initialization import initialize_head
from t2t_mtl.models.families.numeric.network import NumericNetwork


def continue_network[Network: NumericNetwork](
    parent: Network, tasks: list[Task], config: TrainConfig, schema: NumericSchema
) -> Network:
    """Return a network with the shared module and the heads of `parent`, and a new head for each new task.

    `schema` lists `tasks` first. The heads of its other tasks are frozen.
    """
    _validate_architecture(parent, config)
    updates = {
        "feature_schema": schema,
        "prior_std": config.prior or parent.config.prior_std,
        "inherited_anchor_name": parent.config.anchor_task_name,
    }
    network = type(parent)(parent.config.model_copy(update=updates), parent.shared_module)
    network.reference_features.copy_(parent.reference_features)
    parent_heads = dict(zip(parent.config.feature_schema.tasks, parent.heads, strict=True))
    for task_index, task_name in enumerate(schema.tasks):
        head = network.get_head(task_index)
        if task_name in parent_heads:
            head.load_state_dict(parent_heads[task_name].state_dict())
        else:
            initialize_head(
                head, torch.from_numpy(schema.compute_feature_matrix(tasks[task_index].splits["train"]))
            )
        head.requires_grad_(task_index < len(tasks))
    return network.train()


def _validate_architecture(parent: NumericNetwork, config: TrainConfig) -> None:
    if parent.config.has_custom_shared_module or config.shared_module is not None:
        raise UserError(
            f"{config.model} cannot be continued with or from a shared_module, which is stored for inference "
            "only. Leave out model."
        )
    layer_count = parent.config.shared_layer_count or 1
    if config.shared_depth != layer_count:
        raise UserError(f"{config.model} has {layer_count} shared layers. Pass --shared-depth {layer_count}.")
    if names := config.find_non_default_fields("shared_columns", "shared_width"):
        raise UserError(f"{config.model} already determines the shared layers. Leave out {names[0]}.")
