"""The scheme in examples/custom_scheme.py is only registered, and every command then uses it."""

import json
import runpy
from pathlib import Path

import pytest
from support import assert_input_error, load_sample_image

import stegacli
from stegacli.schemes.registry import get_schemes, register_scheme

LsbScheme = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_scheme.py"))["LsbScheme"]
EMBED_ARGUMENTS = ("image-embed", "cover.png", "--survive", "lsb")


@pytest.fixture(autouse=True)
def registered_scheme(isolated_environment):
    load_sample_image("coffee.png", (96, 64)).save("cover.png")
    with register_scheme(LsbScheme()):
        yield


def test_embedding_reveal_and_verify_use_it(cli):
    assert cli(*EMBED_ARGUMENTS, "--text", "hello", "-o", "marked.png").code == 0
    assert cli("image-reveal", "marked.png").out.strip() == "hello"
    assert cli("reveal", "marked.png").code == 0
    assert Path("revealed/marked.txt").read_text() == "hello"
    result = stegacli.verify("marked.png")
    assert result.verified
    assert [(finding.payload, finding.survive) for finding in result.findings] == [("hello", "lsb")]
    assert not stegacli.verify("marked.png", key=stegacli.Key.new()).verified


def test_info_gives_its_capacity_and_embedding_enforces_it(cli):
    capacity_bytes = json.loads(cli("info", "cover.png", "--json").out)["capacity_bits"]["lsb"] // 8
    payload = b"".join(stegacli.Key.new().secret for _ in range(80))
    stegacli.image_embed("cover.png", payload[:capacity_bytes], "full.png", survive="lsb")
    assert stegacli.image_reveal("full.png").payload == payload[:capacity_bytes]
    Path("large.bin").write_bytes(payload[: capacity_bytes + 1])
    assert_input_error(cli, [*EMBED_ARGUMENTS, "--file", "large.bin"], f"({capacity_bytes:,} bytes)")


def test_its_marks_conflict_with_other_schemes_and_theirs_with_it(cli):
    stegacli.image_embed("cover.png", "first", "lsb.png", survive="lsb")
    stegacli.image_embed("cover.png", "first", "none.png", survive="none")
    assert_input_error(cli, ["image-embed", "lsb.png", "--text", "b", "--survive", "none"], "(level lsb)")
    assert_input_error(cli, ["sign", "lsb.png", "--text", "b"], "(level lsb)")
    assert_input_error(cli, ["image-embed", "none.png", "--text", "b", "--survive", "lsb"], "(level none)")


def test_it_gets_shares_and_recipients_from_the_pipeline():
    recipient = stegacli.Key.new()
    load_sample_image("chelsea.png", (64, 64)).save("second.png")
    covers = ["cover.png", "second.png"]
    stegacli.image_embed(covers, "in two parts", "album/", survive="lsb", spread=True, to=recipient.address)
    revealed = stegacli.image_reveal("album", key=recipient)
    assert (revealed.payload, revealed.addressed) == ("in two parts", True)


def test_a_copy_that_does_not_read_back_is_not_written():
    with pytest.raises(stegacli.ReadBackError):
        stegacli.image_embed("cover.png", "hello", "marked.jpg", survive="lsb")
    assert not Path("marked.jpg").exists()


def test_a_second_scheme_with_the_same_name_is_rejected():
    scheme_count = len(get_schemes())
    with pytest.raises(ValueError, match="'lsb'"), register_scheme(LsbScheme()):
        pass
    assert len(get_schemes()) == scheme_count
