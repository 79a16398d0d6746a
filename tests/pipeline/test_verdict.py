"""The verdict is a pure function, so its test is a table."""

from dataclasses import replace

import pytest

from stegacli import InputError, Key, NothingFoundError, Trace
from stegacli.coding.payload_format import pack_payload
from stegacli.pipeline.comparison import CheckedPicture, Comparison
from stegacli.pipeline.search_summary import DecoderSummary, SearchSummary
from stegacli.pipeline.verdict import VerifyRequest, decide_verdict
from stegacli.schemes.detections import (
    FilesDetection,
    HiddenImagesDetection,
    PayloadDetection,
    ReceiptDetection,
    SignatureDetection,
    Status,
    UntracedDetection,
)
from stegacli.schemes.model.decoder import ExtractedImages
from stegacli.schemes.video.text_watermark.detector import SignatureSpan

KEY = Key.new()
PUBLIC_KEY = Key.public()
VERIFIED = None

SIGNATURE = SignatureDetection(scheme="", key=KEY, text="mine", spans=[SignatureSpan("mine", 0, 1)])
PAYLOAD = PayloadDetection(scheme="", key=KEY, level="jpeg", packed=pack_payload("hi"))
PUBLIC_PAYLOAD = replace(PAYLOAD, key=PUBLIC_KEY)
ADDRESSED_PAYLOAD = replace(PAYLOAD, is_addressed=True)
FOREIGN_ENVELOPE = replace(PUBLIC_PAYLOAD, status=Status.PRESENT)
FILES = FilesDetection(scheme="", key=KEY, files={"a.txt": b"a"})
DAMAGED_FILES = FilesDetection(scheme="", status=Status.DAMAGED, error=NothingFoundError("files damaged"))
ABSENT_FILES = FilesDetection(scheme="", status=Status.ABSENT, error=NothingFoundError("lacks the files"))
BOTH_IMAGES = HiddenImagesDetection(scheme="", extracted=ExtractedImages({0: None, 1: None}, {0: 0}))
ONE_IMAGE = HiddenImagesDetection(scheme="", extracted=ExtractedImages({0: None}, {0: 0}))
NO_IMAGES = HiddenImagesDetection(
    scheme="", status=Status.ABSENT, extracted=ExtractedImages(), error=NothingFoundError("not paired")
)
TRACE = Trace("id", "mine", "Ann", "work.jpg", "2027-01-01", "signer", score=40, confirmed=True, spans=[])
RECEIPT = ReceiptDetection(scheme="", trace=TRACE, match=None)
UNCONFIRMED_RECEIPT = replace(RECEIPT, trace=replace(TRACE, confirmed=False))
RECOGNISED_WORK = UntracedDetection(
    scheme="", status=Status.ABSENT, error=NothingFoundError("shows work.jpg")
)
DAMAGED_STORE = UntracedDetection(
    scheme="", status=Status.NOT_SEARCHED, error=NothingFoundError("store damaged")
)

NEARBY_DECODER = DecoderSummary("decoder", ["a.png", "b.png"])
NAMED_DECODER = replace(NEARBY_DECODER, is_named=True)
ENCRYPTED_DECODER = replace(NEARBY_DECODER, is_encrypted=True)
FILES_DECODER = DecoderSummary("decoder")
A_AND_B = Comparison([CheckedPicture("a.png"), CheckedPicture("b.png")])
ONLY_A = Comparison([CheckedPicture("a.png")])


def create_comparison(**second_image):
    images = [CheckedPicture("a.png", 50, 1, True, False), CheckedPicture("b.png", **second_image)]
    return Comparison(images, ["a.png", "b.png"])


def create_request(comparison=None, requires_trace=False, signer=None, exports_receipt=False, **search):
    search = SearchSummary("input", **search)
    return VerifyRequest(search, comparison or Comparison(), requires_trace, signer, exports_receipt)


# Each case has the detections, the request, and a part of the reason or VERIFIED.
CASES = {
    "nothing": ([], {}, "nothing found with the key"),
    "signature": ([SIGNATURE], {}, VERIFIED),
    "payload": ([PAYLOAD], {}, VERIFIED),
    "files": ([FILES], {"named_key": KEY}, VERIFIED),
    "envelope for another key": ([FOREIGN_ENVELOPE], {}, "nothing found"),
    "public payload": ([PUBLIC_PAYLOAD], {}, "only what anyone could have written"),
    "public payload with --public": ([PUBLIC_PAYLOAD], {"named_key": PUBLIC_KEY}, VERIFIED),
    "public payload beside a signature": ([PUBLIC_PAYLOAD, SIGNATURE], {}, VERIFIED),
    "addressed payload": ([ADDRESSED_PAYLOAD], {}, "only what anyone could have written"),
    "damaged files": ([DAMAGED_FILES], {}, "files damaged"),
    "damaged files beside a signature": ([SIGNATURE, DAMAGED_FILES], {}, "files damaged"),
    "files that the decoder expects": (
        [SIGNATURE, ABSENT_FILES],
        {"decoder": FILES_DECODER},
        "lacks the files",
    ),
    "files that another model's decoder expects": (
        [SIGNATURE, ABSENT_FILES],
        {"decoder": replace(FILES_DECODER, matches_size=False)},
        VERIFIED,
    ),
    "decoder without images": ([], {"decoder": FILES_DECODER}, "the decoder reveals no hidden images"),
    "all images": ([BOTH_IMAGES], {"decoder": NEARBY_DECODER, "comparison": A_AND_B}, VERIFIED),
    "missing image": (
        [ONE_IMAGE, SIGNATURE],
        {"decoder": NEARBY_DECODER, "comparison": ONLY_A},
        "missing: b.png",
    ),
    "named decoder of another model": ([NO_IMAGES, SIGNATURE], {"decoder": NAMED_DECODER}, "not paired"),
    "nearby decoder of another model": ([NO_IMAGES, SIGNATURE], {"decoder": NEARBY_DECODER}, VERIFIED),
    "only a nearby decoder of another model": ([NO_IMAGES], {"decoder": NEARBY_DECODER}, "not paired"),
    "images, but nothing for the named key": (
        [BOTH_IMAGES],
        {"decoder": NAMED_DECODER, "comparison": A_AND_B, "named_key": KEY, "has_key_argument": True},
        "carries nothing for the key",
    ),
    "images of a decoder that the passphrase opened": (
        [BOTH_IMAGES],
        {"decoder": ENCRYPTED_DECODER, "comparison": A_AND_B, "named_key": KEY},
        VERIFIED,
    ),
    "matching originals": (
        [BOTH_IMAGES],
        {"decoder": NEARBY_DECODER, "comparison": create_comparison(psnr=45, matches=True)},
        VERIFIED,
    ),
    "different original": (
        [BOTH_IMAGES],
        {"decoder": NEARBY_DECODER, "comparison": create_comparison(psnr=45, matches=False)},
        "unlike the original: b.png",
    ),
    "degraded image": (
        [BOTH_IMAGES],
        {"decoder": NEARBY_DECODER, "comparison": create_comparison(psnr=18, matches=False, shrunk=True)},
        "under 22 dB at its size: b.png",
    ),
    "unknown original": (
        [BOTH_IMAGES],
        {"decoder": NEARBY_DECODER, "comparison": replace(A_AND_B, unknown_names=["c.png"])},
        "never hidden in it: c.png",
    ),
    "original that is not attached": (
        [FILES],
        {"comparison": Comparison(expected_names=["c.png"])},
        "carries files, but not exactly c.png",
    ),
    "trace": ([RECEIPT], {}, VERIFIED),
    "trace, with nothing else for the named key": ([RECEIPT], {"named_key": KEY}, VERIFIED),
    "trace by the required signer": ([RECEIPT], {"requires_trace": True, "signer": "signer"}, VERIFIED),
    "trace by another signer": ([RECEIPT], {"requires_trace": True, "signer": "other"}, "signed by signer"),
    "unconfirmed trace": ([UNCONFIRMED_RECEIPT], {"requires_trace": True}, "signer is unconfirmed"),
    "signature where a trace is required": ([SIGNATURE], {"requires_trace": True}, "shows no work"),
    "recognised work": ([RECOGNISED_WORK], {}, "shows work.jpg"),
    "recognised work with a signature": ([RECOGNISED_WORK, SIGNATURE], {}, VERIFIED),
    "nothing, and a damaged store": ([DAMAGED_STORE], {}, "no decoder beside it; store damaged"),
    "signature, and a damaged store": ([SIGNATURE, DAMAGED_STORE], {}, VERIFIED),
    "export without a trace": ([SIGNATURE], {"exports_receipt": True}, "holds no receipt's pattern"),
    "export with a trace": ([RECEIPT], {"exports_receipt": True}, VERIFIED),
    "signature, and a decoder that did not open": (
        [SIGNATURE],
        {"decoder_error": InputError("locked")},
        VERIFIED,
    ),
}


@pytest.mark.parametrize(("detections", "arguments", "expected_reason"), CASES.values(), ids=CASES)
def test_verdict(detections, arguments, expected_reason):
    for ordered_detections in (detections, detections[::-1]):
        error = decide_verdict(ordered_detections, create_request(**arguments)).error
        if expected_reason is VERIFIED:
            assert error is None
        else:
            assert isinstance(error, NothingFoundError)
            assert expected_reason in str(error)


def test_a_decoder_that_did_not_open_is_an_input_error_if_nothing_else_is_found():
    error = InputError("locked")
    assert decide_verdict([DAMAGED_STORE], create_request(decoder_error=error)).error is error
