"""The receipts of one cover, from their patterns to the store. Every type of copy uses this."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from stegacli.crypto.keyring import Keyring
from stegacli.errors import ReadBackError
from stegacli.files.transaction import OutputTransaction
from stegacli.schemes.detections import Detection, ReceiptDetection, select_detections
from stegacli.schemes.fingerprint import SCHEME_NAME
from stegacli.schemes.fingerprint.catalogue import ReceiptBundle
from stegacli.schemes.fingerprint.issuing import ReceiptIssuer, describe_weakness
from stegacli.schemes.fingerprint.pattern import FingerprintPattern
from stegacli.schemes.fingerprint.reference import Reference
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.fingerprint.traces import ReceiptSource
from stegacli.schemes.protocols import Expectation
from stegacli.schemes.reports import ReceiptReport
from stegacli.schemes.requests import DetectionContext, SignatureRequest

TOO_PLAIN_REASON = "it is too plain to hold a pattern"


class UntraceableCopyError(ReadBackError):
    """A copy has neither a readable pattern nor a signature."""

    def __init__(self, name: object) -> None:
        super().__init__(f"{name}: {TOO_PLAIN_REASON}, so nothing was written", "Use a larger one.")


class IssuedReceipts:
    def __init__(self, issuer: ReceiptIssuer, reference: Reference, receipts: Sequence[Receipt]) -> None:
        self._issuer = issuer
        self._reference = reference
        self._receipts = receipts
        self._bundle = ReceiptBundle([reference], receipts)
        # The read-back needs the feature index, which is computed while the first copy is written.
        pool = ThreadPoolExecutor(1)
        self._indexing = pool.submit(lambda: self._bundle.feature_index)
        pool.shutdown(wait=False)

    @classmethod
    def from_request(cls, signature: SignatureRequest, reference: Reference) -> "IssuedReceipts":
        receipts = signature.issuer.issue_receipts(reference, signature.work_name, signature.recipients)
        return cls(signature.issuer, reference, receipts)

    def create_pattern(self, copy_index: int) -> FingerprintPattern:
        return self._receipts[copy_index].create_pattern(self._reference)

    def expect_pattern(
        self, copy_index: int, psnr_db: float | None, frame_count: int, has_signature: Callable[[], bool]
    ) -> Expectation:
        """Return the expectation that the copy is traced. One that `has_signature` is useful without that."""
        receipt = self._receipts[copy_index]

        def check_score(detections: list[Detection]) -> ReceiptReport:
            matches = [detection.match for detection in select_detections(detections, ReceiptDetection)]
            score = next((match.score for match in matches if match.receipt == receipt), 0.0)
            if not score and not has_signature():
                raise UntraceableCopyError(receipt.statement.name)
            weakness = describe_weakness(self._bundle, score)
            return ReceiptReport(receipt.seed.hex(), score, psnr_db, frame_count, weakness)

        self._indexing.result()
        context = DetectionContext(
            Keyring.from_keys([]), receipts=ReceiptSource(self._bundle), is_exhaustive=False
        )
        return Expectation(SCHEME_NAME, context, check_score)

    def add_outputs(self, transaction: OutputTransaction) -> None:
        self._issuer.store.add_bundle(self._bundle, transaction)
