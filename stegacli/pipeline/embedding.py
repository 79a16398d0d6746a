"""Embedding, for any carrier.

cover ─► detect ─► check conflicts ─► plan ─► embedders ─► temporary file ─► read back ─► commit
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from threadpoolctl import threadpool_limits

from stegacli.errors import ReadBackError
from stegacli.files.inputs import Input
from stegacli.files.outputs import Output
from stegacli.files.transaction import OutputTransaction
from stegacli.metrics import convert_mse_to_psnr, convert_psnr_to_mse
from stegacli.pipeline.conflicts import check_conflicts, detect_existing_marks, erase_marks
from stegacli.pipeline.detection import detect_marks_together
from stegacli.pipeline.drivers.protocol import Candidate, Driver
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.protocols import Conflict, Embedder, EmbeddingPlan, Expectation
from stegacli.schemes.registry import get_scheme, get_schemes
from stegacli.schemes.reports import ErasureReport, Report
from stegacli.schemes.requests import EmbedRequest

ReportType = TypeVar("ReportType", bound=Report)


@dataclass(frozen=True)
class EmbedTask:
    cover: Carrier
    request: EmbedRequest
    driver: Driver
    outputs: Sequence[Output]  # one for each copy


@dataclass(frozen=True)
class PlannedTask:
    task: EmbedTask
    conflicts: list[Conflict]  # that --discard has allowed
    plans: list[EmbeddingPlan]


@dataclass(frozen=True)
class WrittenCopy:
    """A copy that has been read back, and that takes its name when the transaction commits."""

    carrier: Carrier
    reports: list[Report]

    def find_report(self, report_type: type[ReportType]) -> ReportType | None:
        return next((report for report in self.reports if isinstance(report, report_type)), None)

    def include_erasure(self, mark_psnr_db: float | None) -> float | None:
        """Return the PSNR against the cover, counting any erased mark. The changes are independent."""
        erasure_mse = sum(report.mse for report in self.reports if isinstance(report, ErasureReport))
        if mark_psnr_db is None or not erasure_mse:
            return mark_psnr_db
        return convert_mse_to_psnr(convert_psnr_to_mse(mark_psnr_db) + erasure_mse)


def check_cover(task: EmbedTask) -> None:
    """Make the checks whose cost does not grow with the cover's length."""
    for scheme in get_schemes(task.cover.type):
        scheme.check_cover(task.cover, task.request)


def plan_task(task: EmbedTask) -> PlannedTask:
    """Make every check that can refuse `task`. Nothing is written, and no key is created."""
    cover = task.cover
    request = task.request
    with threadpool_limits(1, "blas"):
        check_cover(task)
        existing = detect_existing_marks(cover, request)
        conflicts = check_conflicts(cover, request, existing)
        plans = [scheme.plan_embedding(cover, request, existing) for scheme in get_schemes(cover.type)]
    return PlannedTask(task, conflicts, [plan for plan in plans if plan is not None])


def run_task(planned: PlannedTask, transaction: OutputTransaction) -> list[WrittenCopy]:
    """Write each copy to a temporary file of `transaction`, and read it back as a user would."""
    task = planned.task
    task.driver.start_writing(task.cover, transaction)
    temporary_paths = [transaction.add_file(output) for output in task.outputs]
    cover = erase_marks(task.cover, planned.conflicts)
    copies: list[WrittenCopy] = []
    for copy_index, temporary_path in enumerate(temporary_paths):
        create_embedders = partial(_create_embedders, planned.plans, copy_index)
        candidates = task.driver.write_candidates(cover, create_embedders, temporary_path)
        if copies and isinstance(copies[-1].carrier, ImageCarrier):
            # The previous copy holds its pixels and its encoded bytes, which its file has too.
            copies[-1] = replace(copies[-1], carrier=ImageCarrier(Input(temporary_paths[copy_index - 1])))
        copies.append(_select_candidate(candidates, planned.conflicts))
    for plan in planned.plans:
        plan.add_outputs(transaction)
    return copies


@contextmanager
def open_transaction() -> Iterator[OutputTransaction]:
    """Commit the outputs of all tasks that run in the block, or none of them."""
    # Idle BLAS threads spin, and would take the cores from torch and the encoder.
    with OutputTransaction() as transaction, threadpool_limits(1, "blas"):
        yield transaction


def _create_embedders(plans: Sequence[EmbeddingPlan], copy_index: int) -> list[Embedder]:
    return [plan.create_embedder(copy_index) for plan in plans]


def _select_candidate(candidates: Iterable[Candidate], conflicts: Sequence[Conflict]) -> WrittenCopy:
    """Return the first candidate that reads back and is not weak. Otherwise the last one decides."""
    outcome: WrittenCopy | ReadBackError | None = None
    for candidate in candidates:
        expectations = []
        for embedder in candidate.embedders:
            expectations += embedder.list_expectations(candidate.copy)
        for conflict in conflicts:
            expectations += conflict.list_expectations()
        try:
            outcome = WrittenCopy(candidate.copy, _read_back(candidate.copy, expectations))
        except ReadBackError as error:
            outcome = error
            continue
        if not any(report.is_weak for report in outcome.reports):
            break
    assert outcome is not None
    if isinstance(outcome, ReadBackError):
        raise outcome
    return outcome


def _read_back(copy: Carrier, expectations: Sequence[Expectation]) -> list[Report]:
    """Search `copy` with the detectors of `verify`, and check what they find against `expectations`."""
    searches = [(get_scheme(expectation.scheme), expectation.context) for expectation in expectations]
    reports = []
    for expectation, detections in zip(expectations, detect_marks_together(copy, searches), strict=True):
        if report := expectation.check(detections):
            reports.append(report)
    return reports
