import runpy
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def test_settings_reference_is_current():
    script_globals = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "generate_settings_reference.py"))
    committed_page = (REPOSITORY_ROOT / "docs" / "settings.md").read_text("utf-8")
    assert committed_page == script_globals["render_reference"](), (
        "Run scripts/generate_settings_reference.py."
    )
