"""Comparing the records of each case, and printing and storing them as they arrive."""

import json
import math
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from gpu_suite.jobs import ENGINES_BY_SIDE, STATIC_SIDE, Case, Record, SuiteOptions

# Relative, for bf16 rounding and PCGrad's random projection order.
PROOF_TOLERANCE = 0.03
COSINE_TOLERANCE = 0.01
# The sides of a whole run sample different examples.
RUN_PROOF_TOLERANCE = 0.25
# The largest logits of a random model are close, so rounding changes some, and then the rest of that row.
MIN_FIRST_TOKEN_AGREEMENT = 0.7
MAX_ERROR_WIDTH = 110


class Report:
    def __init__(self, output_path: Path, options: SuiteOptions):
        self.records: list[Record] = []
        self.environment: dict[str, object] = {}
        """The device and the library versions."""
        self._output_path = output_path
        self._earlier_entries = json.loads(output_path.read_text()) if output_path.exists() else []
        self._settings = {name: value for name, value in asdict(options).items() if name != "directory"}
        self._start_time = time.monotonic()
        self._start_timestamp = datetime.now(UTC).isoformat(timespec="seconds")

    @property
    def is_successful(self) -> bool:
        return all(record.error is None and self._has_equal_work(record) for record in self.records)

    def add_record(self, record: Record) -> None:
        self.records.append(record)
        result = f"FAILED: {record.error}" if record.error else _format_measurement(record)
        print(f"[{time.monotonic() - self._start_time:3.0f} s] {record.job}: {result}", flush=True)
        if record.profile_table:
            print(record.profile_table, flush=True)
        entries = self._earlier_entries + [self._build_entry(record) for record in self.records]
        # Renamed, so that the file is complete whenever this process is killed.
        partial_path = self._output_path.with_suffix(".partial")
        partial_path.write_text(json.dumps(entries, indent=1) + "\n")
        partial_path.replace(self._output_path)

    def print_table(self) -> None:
        """Print the fastest record of each side, and every record that failed or did other work."""
        print(f"\n{self.environment}\nratio: time over that of {STATIC_SIDE}")
        print(f"  {'side':22}{'tuning':14}{'ms':>9}{'ratio':>7}{'GB':>6}  proof")
        for case in dict.fromkeys(record.job.case for record in self.records):
            print(" ".join(case))
            records = sorted(self._select_records(case), key=_get_table_position)
            printed_sides = set()
            for record in records:
                if record.job.side not in printed_sides or record.error or not self._has_equal_work(record):
                    print(self._format_row(record))
                printed_sides.add(record.job.side)
        print(f"{time.monotonic() - self._start_time:.0f} s in total", flush=True)

    def _select_records(self, case: Case) -> list[Record]:
        return [record for record in self.records if record.job.case == case]

    def _find_reference(self, record: Record) -> Record:
        """Return the record of the static engine, or if that failed, of another side of the same case."""
        candidates = [other for other in self._select_records(record.job.case) if other.error is None]
        return min(candidates, key=lambda other: other.job.side != STATIC_SIDE)

    def _compute_ratio(self, record: Record) -> float | None:
        reference = self._find_reference(record)
        return record.seconds / reference.seconds if reference.job.side == STATIC_SIDE else None

    def _compute_agreement(self, record: Record) -> dict[str, float]:
        """Return the fractions of tokens that equal those of the reference. A word is one token."""
        if not record.texts:
            return {}
        matches = [
            [word == other_word for word, other_word in zip(text.split(), other_text.split(), strict=False)]
            for text, other_text in zip(record.texts, self._find_reference(record).texts, strict=True)
        ]
        return {
            "same_first_token": float(np.mean([any(row[:1]) for row in matches])),
            "same_tokens": sum(map(sum, matches)) / max(1, sum(map(len, matches))),
        }

    def _has_equal_work(self, record: Record) -> bool:
        expected_proof = self._find_reference(record).proof
        tolerance = RUN_PROOF_TOLERANCE if record.job.workload == "run" else PROOF_TOLERANCE
        has_equal_proof = all(
            math.isclose(value, expected_proof[name], rel_tol=tolerance, abs_tol=COSINE_TOLERANCE)
            for name, value in record.proof.items()
        )
        first_token_agreement = self._compute_agreement(record).get("same_first_token", 1)
        return has_equal_proof and first_token_agreement >= MIN_FIRST_TOKEN_AGREEMENT

    def _build_entry(self, record: Record) -> dict[str, object]:
        fields = {name: value for name, value in vars(record).items() if name not in ("job", "texts")}
        entry = asdict(record.job) | fields
        if record.error is None:
            entry["ratio"] = self._compute_ratio(record)
            entry["proof"] = record.proof | self._compute_agreement(record)
            entry["has_equal_work"] = self._has_equal_work(record)
        return entry | {"started": self._start_timestamp, "settings": self._settings, **self.environment}

    def _format_row(self, record: Record) -> str:
        tuning = " ".join(str(value) for value in (record.job.attention, record.variant) if value)
        label = f"  {record.job.side:22}{tuning:14}"
        if record.error:
            return f"{label}FAILED: {record.error[:MAX_ERROR_WIDTH]}"
        ratio = self._compute_ratio(record) or math.nan
        proof = record.proof | self._compute_agreement(record)
        values = " ".join(f"{value:.5g}" for value in proof.values())
        if record is self._find_reference(record):
            values += f" ({', '.join(proof)})"
        if not self._has_equal_work(record):
            values += " MISMATCH"
        return f"{label}{1000 * record.seconds:9.1f}{ratio:7.2f}{record.peak_gigabytes:6.1f}  {values}"


def _get_table_position(record: Record) -> tuple[bool, bool, float]:
    side = record.job.side
    return side != STATIC_SIDE, side not in ENGINES_BY_SIDE, record.seconds or math.inf


def _format_measurement(record: Record) -> str:
    proof = ", ".join(f"{name} {value:.5g}" for name, value in record.proof.items())
    return f"{1000 * record.seconds:.1f} ms, {record.peak_gigabytes:.1f} GB, {proof}"
