import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import t2t_mtl
from t2t_mtl import ReportConfig, TrainConfig, UserError
from t2t_mtl.cli.main import main
from tests.support.datasets import generate_sentences, write_custom_task
from tests.support.run_factory import create_finished_run
from tests.support.subprocesses import require_program

STORED_RUN_DIRECTORY = Path(__file__).parents[1] / "runs/format-1/heads"
NAME_WITH_MARKUP = "<script>document.title='run'</script>"
INPUT_WITH_MARKUP = "=<img src=x onerror=document.title='run'> | 100% $_$"
PLOT_NAMES = ["scores", "loss", "dev", "conflict", "cosines", "transfer", "transfer-by-task", "confusion-1"]
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE_VIEWPORT = {"width": 420, "height": 800}


@pytest.fixture
def joint_run(tmp_path, model_directory):
    """Write a joint run, its baselines and an unfinished run to `runs/`, with markup in names and data."""
    labels = ["<b>", "no"]
    sentences = generate_sentences(np.random.default_rng(0), 220)
    lines = [f"{INPUT_WITH_MARKUP} {text},{labels[index % 2]}\n" for index, text in enumerate(sentences)]
    tasks = [write_custom_task(tmp_path, "text,label\n" + "".join(lines)), "demo/y2"]
    settings = {
        "model": model_directory,
        "steps": 4,
        "eval_every": 2,
        "eval_limit": 10,
        "name": NAME_WITH_MARKUP,
    }
    conflict_settings = {"conflict_every": 2, "conflict_large_batch": 8, "conflict_small_batch": 2}
    run = t2t_mtl.train(TrainConfig(tasks=tasks, log_dir="runs/joint", **settings, **conflict_settings))
    matched_batch_sizes = [11, 21]
    for task_index, (task, batch_size) in enumerate(zip(tasks, matched_batch_sizes, strict=True)):
        t2t_mtl.train(
            TrainConfig(tasks=[task], log_dir=f"runs/{task_index}", batch_size=batch_size, **settings)
        )
    shutil.copytree(run.path, "runs/<i>unfinished", ignore=shutil.ignore_patterns("evaluation.json"))
    return run


@pytest.mark.slow
def test_report_renders_offline_with_escaped_text(joint_run, tmp_path):
    assert main(["report", "runs", "--output", "page.html", "--figures", "figures"]) == 0
    chromium_path = require_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_OFFLINE_FLAGS) as browser,
    ):
        page = browser.new_page(offline=True, bypass_csp=True)
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page_text = page.inner_text("body")
        assert page.title() == "runs: t2t-mtl report"
        assert page.query_selector("script, b, i, td img") is None
        assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
        image_widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(image_widths) == len(PLOT_NAMES)
        assert min(image_widths) > 500
        links = page.eval_on_selector_all("nav a", "links => links.map(link => [link.text, link.hash])")
        assert {"Plots", "Audit", "Confusion matrices and classes"} <= {text for text, _ in links}
        for text, selector in links:
            assert page.inner_text(selector) == text
        page.set_viewport_size(PHONE_VIEWPORT)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]

    expected_texts = [
        NAME_WITH_MARKUP,
        INPUT_WITH_MARKUP,
        "<i>unfinished is not finished",
        "Transfer: joint",
        "Gradient conflict",
        "Precision and recall by class",
        "Highest-loss errors",
        f"{joint_run.scores['test']['demo/y2']['r2']:.1f}",
    ]
    for expected_text in expected_texts:
        assert expected_text in page_text
    for plot_name in PLOT_NAMES:
        assert Path(f"figures/{plot_name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"figures/{plot_name}.pdf").read_bytes().startswith(b"%PDF")


def test_report_omits_only_curves_of_corrupt_log():
    shutil.copytree(STORED_RUN_DIRECTORY, "run")
    Path("run/train_log.csv").write_text("step,loss\n1")
    html = t2t_mtl.report(ReportConfig(folders=["run"], output="page.html")).read_text()
    assert "train_log.csv is missing or damaged" in html
    assert "Scores on test" in html


def test_report_replaces_only_its_unchanged_output(tmp_path):
    create_finished_run(tmp_path / "run", {"a": 30})
    config = ReportConfig(folders=["run"], output="page.html")
    t2t_mtl.report(config)
    edited_html = t2t_mtl.report(config).read_text() + "<p>My conclusions</p>"
    config.output.write_text(edited_html)
    with pytest.raises(UserError, match="is not an unchanged output"):
        t2t_mtl.report(config)
    assert config.output.read_text() == edited_html


def test_report_rejects_output_without_html_suffix():
    shutil.copytree(STORED_RUN_DIRECTORY, "run")
    with pytest.raises(UserError, match=r"--output must end in \.html"):
        t2t_mtl.report(ReportConfig(folders=["run"], output="run/evaluation.json"))
