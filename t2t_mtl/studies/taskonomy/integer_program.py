"""The Boolean integer program that allocates a labeling budget (Zamir et al. 2018, section 3.4)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from t2t_mtl.errors import UserError

type WinRateName = Literal["gain", "quality"]

WIN_RATE_NAMES: tuple[WinRateName, ...] = ("gain", "quality")
DEFAULT_SOURCE_COST = 1.0
DEFAULT_TARGET_WEIGHT = 1.0
# The solver stops within an absolute gap of 1e-6, so the largest objective coefficient is scaled to this.
_OBJECTIVE_SCALE = 1e4


@dataclass(frozen=True)
class Transfer:
    """A candidate for solving `target`. The field names are stored in the study's output files."""

    target: str
    sources: tuple[str, ...]
    affinity: float
    gain: float | None = None
    """The test win rate against the low-data baseline."""
    quality: float | None = None
    """The test win rate against the target's fully supervised model."""

    @property
    def is_fully_supervised(self) -> bool:
        """Whether the target is its only source, which denotes its fully supervised model."""
        return self.sources == (self.target,)


def collect_sources(transfers: Iterable[Transfer]) -> list[str]:
    return sorted({source for transfer in transfers for source in transfer.sources})


def collect_task_names(transfers: Iterable[Transfer]) -> list[str]:
    return sorted({name for transfer in transfers for name in (transfer.target, *transfer.sources)})


@dataclass(frozen=True)
class Solution:
    objective: float
    cost: float
    transfers: list[Transfer]
    """One per target."""

    @property
    def sources(self) -> list[str]:
        return collect_sources(self.transfers)

    def compute_mean_win_rate(self, name: WinRateName) -> float | None:
        """Return the mean of the win rate `name` over the targets, or None if any target lacks it."""
        win_rates = [getattr(transfer, name) for transfer in self.transfers]
        if None in win_rates:
            return None
        # Win rates are multiples of a simple fraction, so their mean often lies on a decimal rounding
        # boundary. `fmean` rounds its sum exactly; the last bit of `sum` depends on the Python version.
        return fmean(win_rates)


class _ConstraintRow(NamedTuple):
    coefficients: dict[int, int]
    """By variable index."""
    lower_bound: int
    upper_bound: int


@dataclass(frozen=True)
class BudgetProgram:
    """The program, whose Boolean variables are one per transfer followed by one per source."""

    transfers: list[Transfer]
    source_costs: Mapping[str, float] = field(default_factory=dict)
    target_weights: Mapping[str, float] = field(default_factory=dict)
    transfer_cost: float = 0.0
    affinity_exponent: float = 1.0

    def solve(self, budget: float) -> Solution:
        """Return the solution with the highest objective among those that cost at most `budget`."""
        solution = self._minimize_objective(-self._variable_scores, budget)
        if solution is None:
            raise UserError(
                f"A budget of {budget:g} cannot solve every target. The minimum feasible budget is "
                f"{self.min_budget:g}."
            )
        return solution

    @cached_property
    def min_budget(self) -> float:
        cheapest_solution = self._minimize_objective(self._variable_costs, np.inf)
        if cheapest_solution is None:
            raise UserError(
                "No set of sources solves every target. Allow more sources, or increase --max-order."
            )
        return cheapest_solution.cost

    @cached_property
    def _sources(self) -> list[str]:
        return collect_sources(self.transfers)

    def _get_source_cost(self, source: str) -> float:
        return self.source_costs.get(source, DEFAULT_SOURCE_COST)

    @cached_property
    def _variable_costs(self) -> np.ndarray:
        transfer_costs = [
            0.0 if transfer.is_fully_supervised else self.transfer_cost for transfer in self.transfers
        ]
        source_costs = [self._get_source_cost(source) for source in self._sources]
        return np.array(transfer_costs + source_costs)

    @cached_property
    def _variable_scores(self) -> np.ndarray:
        scores = np.zeros(len(self.transfers) + len(self._sources))
        for index, transfer in enumerate(self.transfers):
            weight = self.target_weights.get(transfer.target, DEFAULT_TARGET_WEIGHT)
            scores[index] = weight * transfer.affinity**self.affinity_exponent
        return scores

    def _iterate_constraint_rows(self) -> Iterator[_ConstraintRow]:
        source_variables = {
            source: index for index, source in enumerate(self._sources, start=len(self.transfers))
        }
        variables_by_target: dict[str, list[int]] = defaultdict(list)
        variables_by_edge: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, transfer in enumerate(self.transfers):
            variables_by_target[transfer.target].append(index)
            for source in transfer.sources:
                variables_by_edge[transfer.target, source].append(index)
        # Each target selects exactly one transfer.
        for variables in variables_by_target.values():
            yield _ConstraintRow(dict.fromkeys(variables, 1), lower_bound=1, upper_bound=1)
        # A transfer requires its sources to be trained, and a trained target must use its own model.
        for (target, source), variables in variables_by_edge.items():
            coefficients = dict.fromkeys(variables, 1) | {source_variables[source]: -1}
            yield _ConstraintRow(coefficients, lower_bound=0 if source == target else -1, upper_bound=0)

    @cached_property
    def _assignment_constraint(self) -> LinearConstraint:
        rows = list(self._iterate_constraint_rows())
        row_indices = [index for index, row in enumerate(rows) for _ in row.coefficients]
        variable_indices = [variable for row in rows for variable in row.coefficients]
        coefficients = [coefficient for row in rows for coefficient in row.coefficients.values()]
        matrix = sparse.csr_array(
            (coefficients, (row_indices, variable_indices)), shape=(len(rows), len(self._variable_costs))
        )
        return LinearConstraint(
            matrix, lb=[row.lower_bound for row in rows], ub=[row.upper_bound for row in rows]
        )

    def _minimize_objective(self, coefficients: np.ndarray, budget: float) -> Solution | None:
        """Minimize `coefficients @ variables` within `budget`. Return None if the program is infeasible."""
        result = milp(
            coefficients * _OBJECTIVE_SCALE / (np.abs(coefficients).max() or 1),
            constraints=[
                self._assignment_constraint,
                LinearConstraint(self._variable_costs[None], ub=budget),
            ],
            integrality=np.ones(len(coefficients)),
            bounds=Bounds(0, 1),
            options={"mip_rel_gap": 0},
        )
        if result.x is None:
            return None
        selected_indices = np.flatnonzero(result.x[: len(self.transfers)] > 0.5)
        transfers = [self.transfers[index] for index in selected_indices]
        # The source variables are ignored: within the budget, the solver may select an unused source.
        source_cost = sum(map(self._get_source_cost, collect_sources(transfers)))
        return Solution(
            objective=float(self._variable_scores[selected_indices].sum()),
            cost=float(self._variable_costs[selected_indices].sum() + source_cost),
            transfers=transfers,
        )
