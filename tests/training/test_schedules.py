import pytest
import torch
from transformers import get_scheduler

from t2t_mtl.training.schedules import compute_learning_rate

TRANSFORMERS_NAMES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant_with_warmup",
    "inverse-sqrt": "inverse_sqrt",
}


@pytest.mark.parametrize("schedule", TRANSFORMERS_NAMES)
@pytest.mark.parametrize("warmup_step_count", [0, 10])
def test_learning_rate_equals_transformers_schedule_without_zero_step(schedule, warmup_step_count):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    [get_factor] = get_scheduler(TRANSFORMERS_NAMES[schedule], optimizer, warmup_step_count, 200).lr_lambdas
    indices = [*range(1, warmup_step_count + 1), *range(warmup_step_count, 200)]
    rates = [
        compute_learning_rate(step, 200, 0.5, warmup_step_count / 200, schedule) for step in range(1, 201)
    ]
    assert rates == pytest.approx([0.5 * get_factor(index) for index in indices])


@pytest.mark.parametrize("schedule", TRANSFORMERS_NAMES)
def test_learning_rate_of_single_step_is_peak(schedule):
    assert compute_learning_rate(1, 1, 0.5, 0.05, schedule) == 0.5
