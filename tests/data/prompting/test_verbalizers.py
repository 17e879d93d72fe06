import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.config.number_grid import NumberGrid
from t2t_mtl.data.prompting.templates import format_number
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer

STSB_VERBALIZER = NumberVerbalizer(NumberGrid(low=0, high=5, step=0.2))


@given(st.floats(0, 5) | st.integers(0, 50).map(lambda tenths: tenths / 10))
def test_number_verbalizer_rounds_like_t5_preprocessing(score):
    [label_index] = STSB_VERBALIZER.get_label_indices(np.array([score]))
    assert STSB_VERBALIZER.texts[label_index] == f"{round(score * 5) / 5:.1f}"


def test_number_verbalizer_rounds_to_nearest_of_points():
    verbalizer = NumberVerbalizer(NumberGrid(points=[0, 1, 100]))
    assert verbalizer.get_label_indices(np.array([-5, 0.4, 0.6, 50, 51, 900])).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"points": [1]}, "two or more numbers"),
        ({"points": [2, 1]}, "increasing order"),
        ({"points": [1, 2], "step": 1}, "either low, high and step, or points"),
        ({"low": 1, "high": 2}, "either low, high and step, or points"),
        ({"points": [1, 2], "low": 0}, "Leave out low and high"),
    ],
)
def test_number_grid_rejects_invalid_points(values, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        NumberGrid(**values)


def test_number_verbalizer_clips_targets_to_grid():
    assert STSB_VERBALIZER.get_label_indices(np.array([-3.0, 9.0])).tolist() == [0, 25]


@pytest.mark.parametrize(
    ("grid", "expected_texts"),
    [
        (NumberGrid(low=-20, high=10, step=10), ["-20", "-10", "0", "10"]),
        (NumberGrid(low=-0.25, high=0.75, step=0.5), ["-0.25", "0.25", "0.75"]),
        (NumberGrid(points=[-0.5, 0, 0.0001, 12, 1e20]), ["-0.5", "0", "0.0001", "12", "1" + "0" * 20]),
    ],
)
def test_number_verbalizer_uses_minimal_decimals(grid, expected_texts):
    assert NumberVerbalizer(grid).texts == expected_texts


@pytest.mark.parametrize("text", ["nan", "inf", "3.8.1", "12", "-1", "", "1e0", "1_0", "3,8", "٣", "about 3"])
def test_parse_output_returns_nan_for_invalid_text(text):
    assert math.isnan(STSB_VERBALIZER.parse_output(text))


def test_parse_output_accepts_values_between_grid_points():
    assert [STSB_VERBALIZER.parse_output(text) for text in ("3.75", "5", "0.0", ".5")] == [3.75, 5, 0, 0.5]


def test_format_number_omits_sign_of_negative_zero():
    assert format_number(-0.04, 1) == "0.0"
