from itertools import product

import t2t_mtl
from t2t_mtl import LeaderboardConfig
from t2t_mtl.cli.main import main
from tests.support.run_factory import create_finished_run

# The change in the number of correct predictions, by style.
PROMPT_EFFECTS = {"default": 0, "canonical": -8, "multiprompt": 2}
LABEL_EFFECTS = {"default": 0, "nonsemantic-overlap": -4, "multiprompt": 0}


def test_ablation_estimates_effect_of_each_factor(tmp_path):
    grid = product(["default", "canonical"], ["default", "nonsemantic-overlap"])
    for prompt_style, label_style in [*grid, ("multiprompt", "multiprompt")]:
        for seed in range(3):
            correct_count = 30 + seed + PROMPT_EFFECTS[prompt_style] + LABEL_EFFECTS[label_style]
            create_finished_run(
                tmp_path / f"{prompt_style}-{label_style}/{seed}",
                {"a": correct_count},
                seed=seed,
                prompt_style=prompt_style,
                label_style=label_style,
            )
    create_finished_run(tmp_path / "other", {"a": 0}, prompt_style="canonical", lr=1)

    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], ablation=True)).records
    effects = [record for record in records if record["kind"] == "effect"]
    summaries = [
        (effect["factor"], effect["level"], effect["pairs"], round(effect["mean"], 6)) for effect in effects
    ]
    assert summaries == [
        ("prompt_style", "canonical", 2, -20),
        ("label_style", "nonsemantic-overlap", 2, -10),
        ("both", "multiprompt, multiprompt", 1, 5),
    ]
    assert effects[0]["high"] < 0
    assert effects[0]["p"] < 0.01
    assert "Prompt style by label style" in str(t2t_mtl.leaderboard(LeaderboardConfig(folders=["."])))


def test_ablation_requires_two_styles(tmp_path, capsys):
    create_finished_run(tmp_path / "run", {"a": 0}, prompt_style="canonical")
    assert main(["leaderboard", "run", "--ablation"]) == 1
    assert "Omit --ablation" in capsys.readouterr().err
