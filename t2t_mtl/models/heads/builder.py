"""The table of head types."""

import copy
from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.models.backbones.base import Backbone
from t2t_mtl.models.backbones.head_layouts import HeadLayout
from t2t_mtl.models.heads.base import Head
from t2t_mtl.models.heads.decoder import DecoderHead
from t2t_mtl.models.heads.options import OptionHead
from t2t_mtl.models.heads.pooled import ClassificationHead, MultiLabelHead, RegressionHead
from t2t_mtl.models.heads.span import SpanHead
from t2t_mtl.models.heads.tagging import TokenHead
from t2t_mtl.pretrained.tokenizer import Tokenizer

type HeadType = Literal[
    "decoder", "span", "classifier", "regressor", "option-scorer", "multi-label", "tagger"
]


class HeadConfig(TypedDict):
    """A head as `config.json` stores it."""

    head: HeadType
    classes: NotRequired[list[str]]
    no_answer: NotRequired[str | None]


_LINEAR_HEAD_BUILDERS: dict[HeadType, Callable[[HeadConfig, int, HeadLayout], Head]] = {
    "span": lambda config, size, layout: SpanHead(
        size, can_abstain=config["no_answer"] is not None, layout=layout
    ),
    "classifier": lambda config, size, layout: ClassificationHead(size, len(config["classes"]), layout),
    "regressor": lambda config, size, layout: RegressionHead(size, layout),
    "option-scorer": lambda config, size, layout: OptionHead(size, layout),
    "multi-label": lambda config, size, layout: MultiLabelHead(size, len(config["classes"]), layout),
    "tagger": lambda config, size, layout: TokenHead(size, len(config["classes"])),
}
_CANONICAL_HEAD_TYPES: dict[TargetType, HeadType] = {
    "class": "classifier",
    "number": "regressor",
    "text": "decoder",
    "choice": "option-scorer",
    "label_set": "multi-label",
    "tags": "tagger",
}


def select_canonical_head(task: TaskDefinition) -> HeadConfig:
    """Return the head that is usual for the task's kind."""
    if task.span:
        return HeadConfig(head="span", no_answer=task.span.no_answer)
    head_type = _CANONICAL_HEAD_TYPES[task.kind_spec.target_type]
    if task.kind_spec.has_label_names:
        return HeadConfig(head=head_type, classes=task.label_names)
    return HeadConfig(head=head_type)


def build_head(config: HeadConfig, backbone: Backbone, tokenizer: Tokenizer) -> Head:
    """Build a head with random weights, or for a decoder with a copy of the backbone's."""
    if config["head"] == "decoder":
        return DecoderHead(copy.deepcopy(backbone.decoder), tokenizer)
    return build_linear_head(config, backbone.hidden_size, backbone.head_layout)


def build_linear_head(config: HeadConfig, hidden_size: int, layout: HeadLayout) -> Head:
    return _LINEAR_HEAD_BUILDERS[config["head"]](config, hidden_size, layout)
