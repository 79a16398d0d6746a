from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image, ImageDraw
from support import decode_frames, get_sample_video_path, load_sample_image, make_video, read_pixels

import stegacli
from stegacli.cli.app import run_cli
from stegacli.schemes.fingerprint import features

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_session_home(tmp_path_factory):
    """Keep fixtures of a wider scope, which run before `isolated_environment`, out of the user's store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEGACLI_HOME", str(tmp_path_factory.mktemp("shared_user") / "config"))
        yield


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, tmp_path_factory, monkeypatch):
    """Run each test in an empty working directory, with no personal key and no passphrase."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEGACLI_HOME", str(tmp_path_factory.mktemp("user") / "config"))
    monkeypatch.delenv("STEGACLI_PASSPHRASE", raising=False)


@pytest.fixture(autouse=True, scope="session")
def memoized_sift():
    """Run SIFT, which is a pure function, once for each of the frames that many tests sign and trace."""
    detect_sift = features._detect_sift

    @lru_cache(256)
    def detect_sift_in_bytes(data, shape, dtype):
        return detect_sift(np.frombuffer(data, dtype).reshape(shape))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            features,
            "_detect_sift",
            lambda luma: detect_sift_in_bytes(luma.tobytes(), luma.shape, luma.dtype),
        )
        yield


@pytest.fixture
def fast_key_derivation(monkeypatch):
    """Reduce Argon2id's memory cost, for tests that derive many keys. The golden files fix the real cost."""
    monkeypatch.setattr("stegacli.crypto.keys.ARGON2_KIBIBYTES", 64)


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process. Its result has `code`, `out` and `err`."""

    def run_command(*arguments):
        exit_code = run_cli([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(code=exit_code, out=stdout, err=stderr)

    return run_command


def write_images_to_hide(directory):
    """Write an RGB PNG, a JPEG, a greyscale PNG and an RGBA PNG. Return their pixels by revealed name."""
    (directory / "more").mkdir(parents=True)
    load_sample_image("astronaut.png", (32, 30)).save(directory / "astronaut.png")
    load_sample_image("chelsea.png", (75, 50)).save(directory / "cat [bold]é.jpg", quality=95)
    gray_image = load_sample_image("camera.png", (21, 33)).convert("L")
    gray_image.save(directory / "more" / "grey.png")
    logo = Image.new("RGBA", (24, 24))
    ImageDraw.Draw(logo).ellipse((3, 3, 20, 20), (200, 40, 30, 255))
    logo.save(directory / "logo.png")
    return {
        "astronaut.png": read_pixels(directory / "astronaut.png"),
        "cat [bold]é.png": read_pixels(directory / "cat [bold]é.jpg"),
        "logo.png": np.array(logo),
        "more/grey.png": np.array(gray_image.convert("RGB")),
    }


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Return a 12-frame video, a model of it with four hidden images, and a clean model of it."""
    directory = tmp_path_factory.mktemp("job")
    frames = decode_frames(get_sample_video_path("carphone_pristine.mp4"), 12)
    video_path = make_video(directory / "video.mkv", frames, audio=["aac"])
    image_directory = directory / "images"
    original_images = write_images_to_hide(image_directory)

    clean_path = directory / "clean.safetensors"
    stegacli.fit(video_path, clean_path, settings=stegacli.Settings(epochs=1, device="cpu"))
    model_path = directory / "model.safetensors"
    embed_settings = stegacli.Settings(epochs=20, device="cpu")
    result = stegacli.embed(video_path, image_directory, model_path, settings=embed_settings)
    return SimpleNamespace(
        video=video_path,
        images=image_directory,
        model=model_path,
        clean=clean_path,
        decoder=directory / "model.decoder.safetensors",
        result=result,
        originals=original_images,
    )
