"""The types of the settings' values."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from t2t_mtl.config.registry import AUTO, BACKBONE_SPECS, ENGINE_SPECS, FAMILY_SPECS


def _convert_path_to_string(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _resolve_path(path: Path) -> Path:
    return path.expanduser().resolve()


def _parse_task_values(value: Any) -> Any:
    """Convert the command line's list of `TASK=VALUE` strings to a mapping."""
    if not isinstance(value, list):
        return value
    if not all("=" in str(pair) for pair in value):
        raise ValueError("expected pairs such as glue/rte=0.5.")
    return dict(pair.rsplit("=", 1) for pair in value)


type Split = Literal["train", "dev", "test", "submission"]
type EvaluationSplit = Literal["dev", "test", "submission"]
type Mixing = Literal["equal", "proportional", "temperature"]
type BalancerName = Literal["sum", "mean", "pcgrad", "mgda", "imtl-g", "aligned-mtl", "cagrad", "upgrad"]
type OptimizerName = Literal["adamw", "adafactor"]
type ScheduleName = Literal["cosine", "linear", "constant", "inverse-sqrt"]
type Precision = Literal["auto", "fp32", "bf16"]
type NameOrPath = Annotated[str, BeforeValidator(_convert_path_to_string)]
type AbsolutePath = Annotated[Path, AfterValidator(_resolve_path)]
type TaskValues = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_parse_task_values)]

# The valid names come from the registry, so that a new entry needs no change here.
if TYPE_CHECKING:
    type FamilyName = str
    type BackboneName = str
    type EngineName = str
else:
    type FamilyName = Literal[*FAMILY_SPECS]
    type BackboneName = Literal[AUTO, *BACKBONE_SPECS]
    type EngineName = Literal[AUTO, *ENGINE_SPECS]
