"""The commands of `t2t-mtl`. Each runs the function of the same name in the package's public API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from t2t_mtl.cli.output.runs import print_output_path, print_run_result
from t2t_mtl.cli.output.studies import (
    print_fewshot,
    print_grouping,
    print_leaderboard,
    print_sweep,
    print_taxonomy,
)
from t2t_mtl.cli.output.tasks import print_task_records
from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.settings import EvaluateConfig, PredictConfig, SubmitConfig, TasksConfig, TrainConfig
from t2t_mtl.config.studies import LeaderboardConfig, ReportConfig, SweepConfig
from t2t_mtl.config.transfer import FewshotConfig, GroupConfig, TaskonomyConfig


@dataclass(frozen=True, kw_only=True)
class Command:
    """The settings, output and help of one command."""

    config_class: type[StrictModel]
    """Its docstring is the command's description."""
    print_result: Callable[[Any, Any], None]
    """Takes the function's result and the config."""
    examples: tuple[str, ...]
    """The arguments of each example in `--help`, after the command's name."""
    is_distributed: bool = False
    """Whether the processes of a launcher share the work in a process group."""

    @property
    def description(self) -> str:
        return self.config_class.__doc__ or ""


COMMANDS = {
    "train": Command(
        config_class=TrainConfig,
        print_result=print_run_result,
        is_distributed=True,
        examples=(
            "--tasks glue --steps 20000 --log-dir runs/glue",
            "--tasks glue/rte glue/mrpc --family heads --balancer pcgrad",
            "--tasks my_task.yaml --model google-t5/t5-small --select best --eval-every 100",
            "--tasks tabular --family numeric",
        ),
    ),
    "evaluate": Command(
        config_class=EvaluateConfig,
        print_result=print_run_result,
        is_distributed=True,
        examples=(
            "--model runs/glue --tasks glue/rte --scoring rank",
            "--model runs/glue --conflict --conflict-large-batch 1024",
            "--model google-t5/t5-small --tasks glue --eval-limit 500",
        ),
    ),
    "predict": Command(
        config_class=PredictConfig,
        print_result=print_output_path,
        is_distributed=True,
        examples=("--model runs/glue --task glue/sst2 --input reviews.csv --output predictions.jsonl",),
    ),
    "submit": Command(
        config_class=SubmitConfig,
        print_result=print_output_path,
        is_distributed=True,
        examples=("--model runs/glue --output glue.zip",),
    ),
    "tasks": Command(
        config_class=TasksConfig,
        print_result=print_task_records,
        examples=("list", "show glue/rte --prompt-style canonical", "audit my_task.yaml --steps 2000"),
    ),
    "sweep": Command(
        config_class=SweepConfig,
        print_result=print_sweep,
        examples=("study.yaml --dry-run", "study.yaml --log-dir runs/study --part 3/8"),
    ),
    "leaderboard": Command(
        config_class=LeaderboardConfig,
        print_result=print_leaderboard,
        examples=("runs/glue runs/glue-heads", "runs/study --format latex"),
    ),
    "report": Command(
        config_class=ReportConfig,
        print_result=print_output_path,
        examples=("runs/study --output report.html --figures plots",),
    ),
    "taskonomy": Command(
        config_class=TaskonomyConfig,
        print_result=print_taxonomy,
        examples=(
            "--tasks glue --budget 3 --log-dir runs/taxonomy",
            "--affinities runs/taxonomy/affinities.csv --budget 2 --target-only glue/rte",
        ),
    ),
    "group": Command(
        config_class=GroupConfig,
        print_result=print_grouping,
        examples=("runs/joint --models 3 --output check.yaml",),
    ),
    "fewshot": Command(
        config_class=FewshotConfig,
        print_result=print_fewshot,
        examples=(
            "--table cases.csv --group site --target outcome",
            "--tasks glue --hold-out glue/rte --steps 200 --shots 0 1 5 10",
        ),
    ),
}
