"""Simulated image distortions: compression, scaling and edits with randomly sampled parameters."""

import io
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, JpegImagePlugin

from stegacli.errors import InputError
from stegacli.media.image.image_io import Pixels, composite_on_white
from stegacli.media.image.in_memory import ImageLike, load_pixels
from stegacli.media.image.tagged_image import TaggedImage, create_tagged_image

Distortion = Callable[[Image.Image, Random], Image.Image]

FILLER_TEXT = "Some words about the photo, and many comments under it. " * 8
MIN_SCREENSHOT_SCALE = 0.6
MAX_SCREENSHOT_SCALE = 2
# Corner positions as (x, y) fractions of the image size, counterclockwise from the top left.
IMAGE_CORNERS = ((0, 0), (0, 1), (1, 1), (1, 0))
CAMERA_VIEW_CORNERS = ((-0.09, -0.11), (-0.03, 1.16), (1.08, 1.02), (1.02, -0.01))


def compress_jpeg(image: TaggedImage, quality: int) -> TaggedImage:
    """Return `image` after a JPEG round trip at `quality`."""
    buffer = io.BytesIO()
    image.composite_on_white().save(buffer, "JPEG", quality=quality)
    with Image.open(buffer) as compressed_image:
        return create_tagged_image(compressed_image)


def get_jpeg_quantization_table(quality: int) -> list[int]:
    """Return the 64 luma quantization steps for `quality`, in row-major order."""
    buffer = io.BytesIO()
    Image.new("L", (8, 8)).save(buffer, "JPEG", quality=quality)
    with JpegImagePlugin.JpegImageFile(io.BytesIO(buffer.getvalue())) as image:
        return list(image.quantization[0])


def scale_image(image: TaggedImage, scale: float) -> TaggedImage:
    width, height = image.size
    scaled_size = max(1, int(scale * width)), max(1, int(scale * height))
    return image.resize(scaled_size, "bilinear")


def adjust_brightness(image: TaggedImage, factor: float) -> TaggedImage:
    return create_tagged_image(ImageEnhance.Brightness(image.composite_on_white()).enhance(factor))


def crop_randomly(image: Image.Image, rng: Random) -> Image.Image:
    """Crop `image` to half its area, with a random aspect ratio and position."""
    width_fraction = rng.uniform(0.5, 1)
    width = round(image.width * width_fraction)
    height = round(image.height / width_fraction / 2)
    left = rng.randint(0, image.width - width)
    top = rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def add_caption(image: Image.Image, rng: Random) -> Image.Image:
    """Cover the top or bottom quarter of `image` with a text banner."""
    captioned_image = image.copy()
    top = rng.choice([0, 0.75]) * image.height
    draw = ImageDraw.Draw(captioned_image)
    draw.rectangle((0, top, image.width, top + image.height / 4), "white")
    draw.text((8, top), f"{FILLER_TEXT}\n{FILLER_TEXT}", "black", font_size=image.height / 10)
    return captioned_image


def add_sticker(image: Image.Image, rng: Random) -> Image.Image:
    """Cover a quarter of the area of `image`, at a random position."""
    width = image.width // 2
    height = image.height // 2
    fractal = Image.effect_mandelbrot((width, height), (-2, -1, 1, 1), 40)
    sticker = ImageOps.colorize(fractal, "red", "yellow")
    left = rng.randint(0, width)
    top = rng.randint(0, height)
    covered_image = image.copy()
    covered_image.paste(sticker, (left, top))
    return covered_image


def simulate_screenshot(image: Image.Image, rng: Random) -> Image.Image:
    """Paste `image`, with a border and at a log-uniform random scale, on a page of text."""
    scale = MIN_SCREENSHOT_SCALE * (MAX_SCREENSHOT_SCALE / MIN_SCREENSHOT_SCALE) ** rng.random()
    scaled_image = ImageOps.scale(image, scale, Image.Resampling.BILINEAR)
    page_size = max(1366, scaled_image.width + 300), max(768, scaled_image.height + 300)
    page = Image.new("RGB", page_size, "white")
    page_text = "\n".join([FILLER_TEXT] * (page.height // 20))
    ImageDraw.Draw(page).text((8, 8), page_text, "black", font_size=16)
    left = rng.randint(0, 290)
    top = rng.randint(0, 290)
    page.paste(ImageOps.expand(scaled_image, 3, "grey"), (left, top))
    return page


def adjust_gamma(image: Image.Image, gamma: float) -> Image.Image:
    lookup_table = [round(255 * (level / 255) ** gamma) for level in range(256)]
    return image.point(lookup_table * 3)


def crop_near_center(image: Image.Image, width_fraction: float, height_fraction: float) -> Image.Image:
    """Crop `image` to the given fractions of its sides, slightly off center."""
    left = 0.52 * (1 - width_fraction) * image.width
    top = 0.44 * (1 - height_fraction) * image.height
    right = left + width_fraction * image.width
    bottom = top + height_fraction * image.height
    return image.crop((round(left), round(top), round(right), round(bottom)))


def apply_color_grade(image: Image.Image, rng: Random) -> Image.Image:
    """Apply a warm tint and raise the black level."""
    lookup_table: list[int] = []
    for channel_gamma in (0.7, 0.85, 1.2):
        lookup_table += [int(230 * (level / 255) ** channel_gamma + 10) for level in range(256)]
    return image.point(lookup_table)


def simulate_camera_capture(image: Image.Image, rng: Random) -> Image.Image:
    """Simulate a photograph of a screen: tint, perspective, blur, uneven illumination and noise."""
    corners = np.array(CAMERA_VIEW_CORNERS) * image.size
    coefficients = _solve_homography(corners, image.size)
    warped_image = apply_color_grade(image, rng).transform(
        image.size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )
    illumination = np.linspace(0.7, 1, image.width)[:, None]
    samples = np.array(warped_image.filter(ImageFilter.GaussianBlur(1.2))) * illumination
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 4, samples.shape)
    return Image.fromarray((samples + noise).clip(0, 255).astype(np.uint8))


def _solve_homography(target_corners: np.ndarray, size: tuple[int, int]) -> list[float]:
    """Return the 8 coefficients of the homography that maps `IMAGE_CORNERS` to `target_corners`."""
    image_corners = np.array(IMAGE_CORNERS) * size
    equations = []
    for (x, y), (u, v) in zip(image_corners, target_corners, strict=True):
        equations.append([x, y, 1, 0, 0, 0, -u * x, -u * y])
        equations.append([0, 0, 0, x, y, 1, -v * x, -v * y])
    return np.linalg.solve(equations, target_corners.ravel()).tolist()


# No level of --survive is robust to these edits, but the fingerprint pattern of a receipt is.
SEVERE_EDITS: dict[str, Distortion] = {
    "tenth": lambda image, _: crop_near_center(image, 0.32, 0.32),
    "half": lambda image, _: crop_near_center(image, 0.71, 0.71),
    "story": lambda image, _: crop_near_center(image, min(1, 9 / 16 * image.height / image.width), 1),
    "grade": apply_color_grade,
    "turn_30": lambda image, _: image.rotate(30, Image.Resampling.BICUBIC),
    "camera": simulate_camera_capture,
    "median": lambda image, _: image.filter(ImageFilter.MedianFilter(5)),
}
EDITS: dict[str, Distortion] = {
    "crop": crop_randomly,
    "caption": add_caption,
    "sticker": add_sticker,
    "screenshot": simulate_screenshot,
    "mirror": lambda image, _: ImageOps.mirror(image),
    "turn": lambda image, rng: image.rotate(rng.choice([90, 270]), expand=True),
    "tilt": lambda image, rng: image.rotate(rng.uniform(-5, 5), Image.Resampling.BICUBIC),
    "border": lambda image, rng: ImageOps.expand(image, rng.randint(5, 60), rng.choice(["white", "black"])),
    "grey": lambda image, _: image.convert("L").convert("RGB"),
    "contrast": lambda image, rng: ImageEnhance.Contrast(image).enhance(rng.choice([0.8, 1.2])),
    "gamma": lambda image, rng: adjust_gamma(image, rng.choice([0.8, 1.2])),
}


def _bind_parameter(transform: Callable[[TaggedImage, Any], TaggedImage], value: float) -> Distortion:
    """Return a deterministic distortion that calls `transform` with `value`."""
    return lambda image, _: transform(create_tagged_image(image), value).to_pil_image()


JPEG_QUALITIES = (90, 80, 75, 70, 60, 50, 45, 30, 15)
RESIZE_PERCENTAGES = (90, 80, 75, 62, 60, 55, 25)
BRIGHTNESS_PERCENTAGES = (90, 110, 120)
TREATMENTS = {
    **{f"jpeg_{quality}": _bind_parameter(compress_jpeg, quality) for quality in JPEG_QUALITIES},
    **{f"resize_{percent}": _bind_parameter(scale_image, percent / 100) for percent in RESIZE_PERCENTAGES},
    **{
        f"brightness_{percent}": _bind_parameter(adjust_brightness, percent / 100)
        for percent in BRIGHTNESS_PERCENTAGES
    },
    "gamma_85": lambda image, _: adjust_gamma(image, 0.85),
    "gamma_115": lambda image, _: adjust_gamma(image, 1.15),
    **EDITS,
    **SEVERE_EDITS,
}


def treat(picture: ImageLike, *treatments: str, seed: int = 0) -> Pixels:
    """Composite `picture` on white, and apply `treatments` in order.

    `treatments` are keys of `TREATMENTS`. `seed` determines their random parameters.
    """
    image = Image.fromarray(composite_on_white(load_pixels(picture)))
    rng = Random(seed)
    for name in treatments:
        if name not in TREATMENTS:
            raise InputError(f"there is no treatment {name}", f"Use one of: {', '.join(TREATMENTS)}.")
        image = TREATMENTS[name](image, rng)
    return np.array(image)
