"""Time from a command to its first step, against only importing transformers and loading the model."""

import subprocess
import sys
import tempfile

from harness import PACKAGE_SIDE, RunRound, build_parser, report_results, select_settings, time_sides

from t2t_mtl import TrainConfig

LOAD_MODEL = """
import os, sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
os._exit(0)
"""
RUN_UNTIL_FIRST_STEP = """
import os, sys
from t2t_mtl.cli.main import main
from t2t_mtl.training.train_step import TrainStep
TrainStep.run_step = lambda *_: os._exit(0)
sys.exit(main(sys.argv[1:]) or "The command ran no step.")
"""


def build_process_side(*python_arguments: str) -> RunRound:
    def run_round(_round_index: int) -> None:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(
                [sys.executable, *python_arguments], cwd=directory, check=True, capture_output=True
            )

    return run_round


def main() -> None:
    arguments = build_parser(__doc__, round_count=5).parse_args()
    config = TrainConfig(**select_settings(arguments, TrainConfig))
    train_arguments = ["train", "--model", config.model, "--tasks", *config.tasks]
    if config.data_dir:
        train_arguments.append(f"--data-dir={config.data_dir}")
    sides = {
        PACKAGE_SIDE: build_process_side("-c", RUN_UNTIL_FIRST_STEP, *train_arguments),
        "import and load": build_process_side("-c", LOAD_MODEL, config.model),
        "--help": build_process_side("-m", "t2t_mtl", "--help"),
        "tasks list": build_process_side("-m", "t2t_mtl", "tasks", "list"),
    }
    seconds, _ = time_sides(sides, arguments)
    report_results(seconds, {}, arguments)


if __name__ == "__main__":
    main()
