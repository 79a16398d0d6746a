"""Signing copies for recipients, tracing them, and checking exported receipts."""

import json
import random
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw
from support import (
    GOLDEN_DIRECTORY,
    NoteRecorder,
    assert_input_error,
    build_command_line,
    compute_psnr,
    decode_frames,
    get_sample_video_path,
    load_sample_image,
    make_video,
    read_pixels,
    read_safetensors,
    snapshot_files,
    write_modified_copy,
)

import stegacli
from stegacli import InputError, Key
from stegacli.crypto.addresses import Address
from stegacli.crypto.keys import get_personal_key_path
from stegacli.schemes.fingerprint import catalogue
from stegacli.schemes.fingerprint.detector import FingerprintDetector
from stegacli.schemes.fingerprint.scoring import compute_score_threshold
from stegacli.schemes.fingerprint.store import ReceiptStore

OWNER_KEY = Key(bytes(range(32)))
ATTACKER_KEY = Key(bytes(range(1, 33)))
TEXT = "© 2027 Example Studio. All rights are reserved, and this is too long for a signature."
RECIPIENTS = ["acme", "bolt", "core", "dune", "echo"]
PUBLIC_TAGS = {ExifTags.Base.Orientation: 6, ExifTags.Base.Copyright: "Ann"}


@pytest.fixture(scope="module")
def delivery(tmp_path_factory):
    """Sign two images for five recipients, then export the receipt of one copy and distort that copy."""
    directory = tmp_path_factory.mktemp("delivery")
    source_directory = directory / "in"
    output_directory = directory / "out"
    (source_directory / "more").mkdir(parents=True)
    exif = Image.Exif()
    exif.update(PUBLIC_TAGS | {ExifTags.Base.HostComputer: "a private tag"})
    astronaut = load_sample_image("astronaut.png", (500, 500))
    astronaut.save(source_directory / "a.jpg", quality=85, exif=exif, progressive=True)
    load_sample_image("coffee.png", (600, 400)).save(source_directory / "more/b.png")
    load_sample_image("coffee.png", (40, 30)).save(source_directory / "more/icon.png")
    (source_directory / "notes.txt").write_text("hello")
    OWNER_KEY.save(source_directory / "oops.txt")
    key_path = directory / "owner.key"
    OWNER_KEY.save(key_path)

    store_directory = directory / "receipts"
    owner_options = {"key": OWNER_KEY, "receipts": store_directory}
    notes = NoteRecorder()
    stegacli.sign(
        source_directory, TEXT, output_directory, recipients=RECIPIENTS, progress=notes, **owner_options
    )
    receipt_path = directory / "b.receipt"
    stegacli.list_receipts(recipient="bolt", work="b.png", export=receipt_path, **owner_options)
    return SimpleNamespace(
        source_directory=source_directory,
        output_directory=output_directory,
        store_directory=store_directory,
        key_path=key_path,
        owner_options=owner_options,
        owner_arguments=("--key", key_path, "--receipts", store_directory),
        notes=notes,
        receipt_path=receipt_path,
        leaked_image=stegacli.treat(output_directory / "bolt/more/b.png", "half", "jpeg_70"),
    )


def trace_copies(suspect, **options):
    """Return the source name and the recipient of every copy that `suspect` is traced to."""
    return sorted((trace.work, trace.recipient) for trace in stegacli.verify(suspect, **options).traces)


def assert_untraced(result):
    assert result.verified is False
    assert result.traces == []


def truncate_file(path, removed_byte_count):
    Path(path).write_bytes(Path(path).read_bytes()[:-removed_byte_count])


def test_copies_keep_source_names_formats_and_sizes(delivery):
    assert sorted(path.name for path in delivery.output_directory.iterdir()) == RECIPIENTS
    recipient_directory = delivery.output_directory / "acme"
    names = [str(path.relative_to(recipient_directory)) for path in snapshot_files(recipient_directory)]
    assert sorted(names) == ["a.jpg", "more/b.png"]
    for name in names:
        source_path = delivery.source_directory / name
        copy_path = recipient_directory / name
        assert copy_path.stat().st_size == pytest.approx(source_path.stat().st_size, rel=0.1)
        assert 50 <= compute_psnr(read_pixels(source_path), read_pixels(copy_path)) < 51.5
    with Image.open(recipient_directory / "a.jpg") as copy:
        assert dict(copy.getexif()) == PUBLIC_TAGS
        assert copy.info["progressive"] == 1
    for fragment in ("too small: ", "icon.png", "notes.txt", "oops.txt", "Your receipts are in"):
        assert fragment in "\n".join(delivery.notes)


@pytest.mark.parametrize(
    "distortions",
    [
        ["jpeg_15"],
        ["tenth", "jpeg_75"],
        ["story", "grade", "mirror", "jpeg_60"],
        ["turn_30", "screenshot"],
        ["camera"],
    ],
    ids="+".join,
)
def test_distorted_copy_is_traced_to_its_recipient(delivery, distortions):
    suspect = stegacli.treat(delivery.output_directory / "core/a.jpg", *distortions)
    assert trace_copies(suspect, **delivery.owner_options) == [("a.jpg", "core")]


def test_averaged_copies_are_traced_to_every_colluder(delivery):
    colluders = RECIPIENTS[:4]
    copies = [read_pixels(delivery.output_directory / name / "more/b.png") for name in colluders]
    suspect = stegacli.treat(np.mean(copies, 0).round().astype(np.uint8), "jpeg_80")
    assert trace_copies(suspect, **delivery.owner_options) == [("more/b.png", name) for name in colluders]


def test_original_is_recognised_but_not_traced(delivery):
    result = stegacli.verify(delivery.source_directory / "a.jpg", **delivery.owner_options)
    assert_untraced(result)
    assert result.recognised == ["a.jpg"]
    assert "shows a.jpg, but" in result.reason
    unrelated_image = load_sample_image("chelsea.png", (450, 300))
    assert stegacli.verify(unrelated_image, **delivery.owner_options).recognised == []


def test_scores_of_wrong_seeds_are_standard_normal(delivery):
    detector = FingerprintDetector(ReceiptStore(OWNER_KEY, delivery.store_directory), is_quick=True)
    detector.add_frame(delivery.leaked_image, 0, 1)
    (match,) = detector.get_reference_matches()
    generator = random.Random(0)
    scores = np.array([match.scorer.compute_score(generator.randbytes(32)) for _ in range(10_000)])
    assert abs(scores.mean()) < 0.04
    assert abs(scores.std() - 1) < 0.03
    assert 170 < (scores > 2).sum() < 290
    assert 6.1 < compute_score_threshold(1) < compute_score_threshold(5) < compute_score_threshold(50_000) < 8


def test_third_party_verifies_exported_receipt_without_key(delivery, cli):
    Image.fromarray(delivery.leaked_image).save("leak.png")
    assert cli("verify", "leak.png", *delivery.owner_arguments, "--export-receipt", "leak.receipt").code == 0
    address = json.loads(cli("key", "show", "--key", delivery.key_path, "--json").out)["address"]
    verify_arguments = ("verify", "leak.png", "--receipt", "leak.receipt")

    without_signer = cli(*verify_arguments)
    assert without_signer.code == 1
    assert address in without_signer.out
    assert "unconfirmed" in without_signer.out
    assert "Traced" not in without_signer.out
    assert "--signer" in without_signer.err
    assert json.loads(cli(*verify_arguments, "--json").out)["verified"] is False

    with_wrong_signer = cli(*verify_arguments, "--signer", ATTACKER_KEY.address)
    assert with_wrong_signer.code == 1
    assert "Traced" not in with_wrong_signer.out

    assert cli(*verify_arguments, "--signer", address).out.startswith("Traced to the copy for bolt")
    (trace,) = json.loads(cli(*verify_arguments, "--signer", address, "--json").out)["traces"]
    assert trace["score"] > 9
    assert trace["text"] == TEXT
    assert trace["recipient"] == "bolt"
    assert trace["work"] == "more/b.png"
    assert trace["signer"] == address
    assert trace["confirmed"] is True
    assert b"acme" not in Path("leak.receipt").read_bytes()
    assert not get_personal_key_path().exists()


def test_contact_sheet_shows_several_suspects(delivery, cli):
    suspects = [delivery.output_directory / name for name in ("acme/a.jpg", "bolt/more/b.png")]
    assert cli("verify", *suspects, *delivery.owner_arguments, "--sheet", "sheet.png").code == 0
    sheet = read_pixels("sheet.png")
    assert len(sheet) > 1000
    reference_panel = sheet[40:500, 20:500]
    suspect_panel = sheet[40:500, 796:1276]
    assert compute_psnr(reference_panel, suspect_panel) > 30


@pytest.mark.parametrize(
    ("original_text", "forged_text"),
    [("bolt", "acme"), ("Example", "Another"), (OWNER_KEY.address, ATTACKER_KEY.address)],
    ids=["recipient", "text", "signer"],
)
def test_altered_statement_is_rejected(delivery, original_text, forged_text):
    def alter_statement(header, _):
        receipt = header["receipts"][0]
        receipt["statement"] = receipt["statement"].replace(original_text, forged_text)

    forged_path = write_modified_copy(delivery.receipt_path, "forged.receipt", alter_statement)
    result = stegacli.verify(delivery.leaked_image, receipt=forged_path)
    assert_untraced(result)
    assert "changed after it was signed" in result.reason


def test_statement_signed_by_another_key_has_another_pattern(delivery):
    def replace_signer(header, _):
        statement = header["receipts"][0]["statement"].replace(OWNER_KEY.address, ATTACKER_KEY.address)
        signature = ATTACKER_KEY.identity.sign_message(b"stegacli receipt 1\n" + statement.encode())
        header["receipts"] = [{"statement": statement, "signature": signature.hex()}]

    forged_path = write_modified_copy(delivery.receipt_path, "forged.receipt", replace_signer)
    result = stegacli.verify(delivery.leaked_image, receipt=forged_path)
    assert_untraced(result)
    assert result.recognised == ["more/b.png"]
    result = stegacli.verify(
        delivery.leaked_image, receipt=delivery.receipt_path, signer=ATTACKER_KEY.address
    )
    assert not result.verified


def test_substituted_reference_is_rejected(delivery):
    def replace_reference(_, tensors):
        tensors["0.0"] = np.frombuffer((delivery.source_directory / "a.jpg").read_bytes(), np.uint8)

    forged_path = write_modified_copy(delivery.receipt_path, "forged.receipt", replace_reference)
    with pytest.raises(InputError, match="not the one that was signed"):
        stegacli.verify(delivery.leaked_image, receipt=forged_path)


def test_counterfeit_original_is_identified_as_the_later_claim(delivery):
    """The attacker subtracts a pattern from the published copy, and claims the result as the original."""
    published = read_pixels(delivery.output_directory / "bolt/more/b.png")
    marked_twice = read_pixels(stegacli.sign(published, "mine", "first.png", key=ATTACKER_KEY).output)
    counterfeit = (2 * published.astype(int) - marked_twice).clip(0, 255).astype(np.uint8)
    (copy,) = stegacli.sign(counterfeit, "mine", "second.png", key=ATTACKER_KEY, discard=True).copies
    stegacli.list_receipts(copy.receipt, export="attacker.receipt", key=ATTACKER_KEY)
    assert trace_copies(published, receipt="attacker.receipt") == []
    assert trace_copies("attacker.receipt", receipt=delivery.receipt_path) == [("more/b.png", "bolt")]
    assert trace_copies(delivery.receipt_path, receipt="attacker.receipt") == []
    result = stegacli.verify(delivery.receipt_path, receipt="attacker.receipt", key=ATTACKER_KEY)
    assert "is the earlier claim" in result.reason


def test_claim_made_from_exported_reference_is_undecided(delivery):
    _, tensors = read_safetensors(delivery.receipt_path)
    (copy,) = stegacli.sign(tensors["0.0"].tobytes(), "mine", "stolen.png", key=ATTACKER_KEY).copies
    stegacli.list_receipts(copy.receipt, export="attacker.receipt", key=ATTACKER_KEY)
    owner_result = stegacli.verify("attacker.receipt", **delivery.owner_options)
    attacker_result = stegacli.verify(delivery.receipt_path, key=ATTACKER_KEY)
    for result in (owner_result, attacker_result):
        assert not result.verified
        assert "undecided" in result.reason
        assert "published" in result.hint


def test_pattern_copied_to_other_content_is_not_traced(delivery):
    copy = read_pixels(delivery.output_directory / "bolt/more/b.png")
    pattern = copy.astype(int) - read_pixels(delivery.source_directory / "more/b.png")
    for cover in (np.array(load_sample_image("chelsea.png", (600, 400))), np.full((400, 600, 3), 128)):
        suspect = (cover + 3 * pattern).clip(0, 255).astype(np.uint8)
        result = stegacli.verify(suspect, receipt=delivery.receipt_path)
        assert_untraced(result)
        assert result.recognised == []


def test_sign_rejects_a_recipients_copy(delivery):
    copy_path = delivery.output_directory / "acme/a.jpg"
    with pytest.raises(InputError, match="for acme already"):
        stegacli.sign(copy_path, TEXT, "again", recipients="zed", **delivery.owner_options)
    assert not snapshot_files()


def test_near_duplicates_text_pages_and_featureless_images_are_traced():
    Path("in").mkdir()
    generator = np.random.default_rng(0)
    scene = np.array(load_sample_image("chelsea.png", (460, 300)))
    for index in range(6):
        left = index // 2
        noisy_crop = scene[:, left : left + 450] + generator.normal(0, 1.5, (300, 450, 3))
        Image.fromarray(noisy_crop.clip(0, 255).astype(np.uint8)).save(f"in/burst{index}.jpg", quality=90)
    for path in ("in/page.png", "other_page.png"):
        lines = [" ".join(map(str, generator.integers(0, 9999, 14))) for _ in range(20)]
        page = Image.new("RGB", (600, 400), "white")
        ImageDraw.Draw(page).text((9, 9), "\n".join(lines), "black", font_size=15)
        page.save(path)
    sky = np.linspace((90, 140, 220), (190, 210, 240), 400)[:, None] + np.zeros((600, 1))
    Image.fromarray(sky.astype(np.uint8)).save("in/sky.png")

    copies = stegacli.sign("in", "me", recipients="acme").copies
    assert [copy.source.name for copy in copies if "crop" in copy.warning] == ["sky.png"]
    for name, distortion in (("burst3.jpg", "half"), ("page.png", "resize_75"), ("sky.png", "resize_75")):
        suspect = stegacli.treat(f"signed/acme/{name}", distortion, "jpeg_80")
        assert trace_copies(suspect) == [(name, "acme")]
    assert stegacli.verify("other_page.png").recognised == []


def test_excerpt_inside_a_longer_video_is_located_in_time():
    frames = decode_frames(get_sample_video_path("bikes.mp4"), 110)
    source = make_video("in.mp4", frames, "libx264", "yuv420p", audio=["aac"])
    acme_copy, bolt_copy = stegacli.sign(source, TEXT, recipients=["acme", "bolt"]).copies
    assert acme_copy.signature is None
    assert acme_copy.mark_psnr >= 48
    assert acme_copy.output.stat().st_size < 1.4 * Path(source).stat().st_size

    # The excerpt is cropped, mirrored and played 10% faster.
    signed_frames = decode_frames(bolt_copy.output)
    excerpt = [
        np.ascontiguousarray(signed_frames[40 + int(1.1 * index)][16:256, 500:100:-1]) for index in range(50)
    ]
    unrelated_frame = np.array(load_sample_image("coffee.png", (400, 240)))
    suspect_frames = [unrelated_frame] * 25 + excerpt + [unrelated_frame] * 9
    (trace,) = stegacli.verify(make_video("leak.mp4", suspect_frames, "libx264", "yuv420p")).traces
    assert trace.recipient == "bolt"
    assert trace.work == "in.mp4"
    assert (trace.spans[0].start, trace.spans[-1].end) == pytest.approx((1, 3), abs=0.15)
    assert (trace.spans[0].work_start, trace.spans[-1].work_end) == pytest.approx((1.6, 3.8), abs=0.15)
    assert trace_copies(signed_frames[70]) == [("in.mp4", "bolt")]


def test_averaging_frames_of_a_long_video_cancels_its_pattern():
    frames = [np.array(load_sample_image("coffee.png", (128, 128))).clip(30, 220)] * 60
    source = make_video("in.mkv", frames, timestamps_ms=[2000 * index for index in range(60)])
    signed_frames = decode_frames(stegacli.sign(source, TEXT, "out.mkv").output)
    residuals = np.array(signed_frames, float) - frames
    assert residuals.mean(0).var() < 0.1 * residuals.var()


def test_static_video_is_aligned_at_the_same_time(monkeypatch):
    """All its frames match equally, and the patched index proposes only the last keyframes."""
    compute_keyframes = catalogue.compute_keyframes
    monkeypatch.setattr(catalogue, "compute_keyframes", lambda reference: compute_keyframes(reference)[-2:])
    frames = [np.array(load_sample_image("coffee.png", (128, 128)))] * 20
    source = make_video("in.mkv", frames, timestamps_ms=[2000 * index for index in range(20)])
    (trace,) = stegacli.verify(stegacli.sign(source, TEXT, "out.mkv").output).traces
    assert [(span.start, span.work_start) for span in trace.spans] == [(0, 0)]


def test_receipts_command_lists_removes_and_purges(delivery, cli):
    shutil.copytree(delivery.store_directory, "store")
    command = ("receipts", "--key", delivery.key_path, "--receipts", "store")
    store_bytes = b"".join(snapshot_files("store").values())
    for plaintext in (b"acme", b"Example", b"b.png", b"JFIF"):
        assert plaintext not in store_bytes
    assert len(cli(*command).out.splitlines()) == 11
    assert_input_error(cli, [*command, "--remove"], "no receipt is selected")

    entry = json.loads(cli(*command, "--for", "bolt", "--work", "b.png", "--json").out)
    assert cli(*command, entry["id"][:12], "--remove").code == 0
    assert trace_copies(delivery.leaked_image, key=OWNER_KEY, receipts="store") == []
    assert cli(*command, "--work", "a.jpg", "--remove").code == 0
    assert len(stegacli.list_receipts(key=OWNER_KEY, receipts="store")) == 4

    assert cli(*command, "--work", "a.jpg", "--purge").code == 0
    assert sum(map(len, snapshot_files("store").values())) < 0.7 * len(store_bytes)
    assert cli("receipts", "--receipts", "store").code == 1


def test_concurrent_sign_commands_keep_all_receipts():
    load_sample_image("coffee.png", (300, 200)).save("a.png")
    Key.personal()
    processes = [
        subprocess.Popen(build_command_line("sign", "a.png", "--text", "me", "--for", recipient))
        for recipient in RECIPIENTS[:2]
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert trace_copies("signed/bolt/a.png") == [("a.png", "bolt")]
    assert [entry.committed for entry in stegacli.list_receipts()] == [True, True]


def test_failed_delivery_leaves_no_receipts(cli):
    Path("in").mkdir()
    load_sample_image("coffee.png", (300, 200)).save("in/a.png")
    shutil.copy("in/a.png", "in/b.png")
    truncate_file("in/b.png", 9000)
    load_sample_image("chelsea.png", (300, 200)).save("in/c.jpg")
    truncate_file("in/c.jpg", 4000)
    assert cli("sign", "in", "--text", "me", "--for", "acme").code == 2
    assert not Path("signed").exists()
    assert cli("receipts").code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--for", "../x"], "is not a valid directory name"),
        (["--for", "CON"], "is not a valid directory name"),
        (["--for", "lpt1.txt"], "is not a valid directory name"),
        (["--for", "Acme Inc."], "is not a valid directory name"),
        (["a.png"], "two outputs have this name"),
        (["--for", "Acme", "--for", "acme"], "named twice"),
        (["--for", "a", "--for", "b", "-o", "one.png"], "-o names one file, but there are several"),
        (["-o", "out/", "--receipts", "out/kept"], "would contain your receipts"),
    ],
)
def test_sign_rejects_invalid_recipients_and_outputs(cli, arguments, message):
    load_sample_image("coffee.png", (300, 200)).save("a.png")
    assert_input_error(cli, ["sign", "a.png", "--text", "me", *arguments], message)


@given(st.binary(min_size=32, max_size=32), st.integers(19, 130))
def test_address_parser_ignores_case_and_whitespace_and_detects_typos(secret, index):
    address = Key(secret).address
    assert str(Address.parse(f"\ufeff {address[:index].upper()}\r\n{address[index:]}\n")) == address
    assert Key(secret).only_for("signatures").address != address
    wrong_character = "b" if address[index] == "a" else "a"
    with pytest.raises(InputError, match="damaged"):
        Address.parse(address[:index] + wrong_character + address[index + 1 :])


@pytest.mark.parametrize("suspect_name", ["v1.receipt-copy.jpg", "v1.receipt-copy.mp4"])
def test_version_1_store_and_exported_receipt_are_readable(suspect_name):
    key = Key.load(GOLDEN_DIRECTORY / "v1.key")
    assert key.address == (GOLDEN_DIRECTORY / "v1.address").read_text().strip()
    store_options = {"receipts": GOLDEN_DIRECTORY / "v1.receipts", "key": key}
    export_options = {"receipt": GOLDEN_DIRECTORY / "v1.receipt"}
    for options in (store_options, export_options):
        (trace,) = stegacli.verify(GOLDEN_DIRECTORY / suspect_name, signer=key.address, **options).traces
        assert trace.text == "© golden"
        assert trace.recipient == "acme"
