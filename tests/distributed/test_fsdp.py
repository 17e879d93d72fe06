import pytest

from tests.support.datasets import write_custom_task
from tests.support.keyword_tasks import write_keyword_tasks
from tests.support.run_files import read_losses
from tests.support.subprocesses import format_flags, start_processes, wait_for_exit_codes
from tests.support.training import train_with_settings


@pytest.mark.slow
def test_sharded_bf16_run_is_close_to_single_process_run(base_settings, tmp_path):
    table = "text,label\nthe cat sat,cat\na dog ran,dog\n"
    task_paths = [
        write_custom_task(tmp_path, table, test_content=table, kind="span"),
        write_custom_task(tmp_path, table, test_content=table, kind="generation", name="generation"),
        *write_keyword_tasks(tmp_path),
    ]
    settings = base_settings | {"tasks": task_paths, "family": "heads", "precision": "bf16"}
    settings |= {"steps": 3, "batch_size": 1}
    expected_run = train_with_settings(settings, log_dir="single")
    processes = start_processes(["train", *format_flags(**settings, shard=True, eval_untrained=True)], 2)
    assert wait_for_exit_codes(processes) == [0, 0], processes[0].stderr_path.read_text()
    assert read_losses(settings["log_dir"]) == pytest.approx(read_losses(expected_run.path), rel=0.03)
