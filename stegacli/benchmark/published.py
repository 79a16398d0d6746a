"""Published figures, by suite. Their data and hardware differ, so they never share a table with ours."""

from stegacli.benchmark.tables import Cell, Table

STEGANERV_SOURCE = "StegaNeRV (Biswal et al., 2024): NeRV-L, 250 frames of 1080p UVG, DIV2K crops, an A100."


def _make_table(name: str, title: str, source: str, columns: str, *rows: tuple[Cell, ...]) -> Table:
    """Return a table of `rows`, whose column names are the words of `columns`."""
    return Table(name, title, source, [dict(zip(columns.split(), row, strict=True)) for row in rows])


PUBLISHED_TABLES = {
    "video": [
        _make_table(
            "steganerv-sizes",
            "StegaNeRV by image size, in Beauty",
            STEGANERV_SOURCE,
            "side hidden_psnr",
            (128, 35.57),
            (320, 32.63),
            (512, 31.30),
            (1088, 25.74),
        )
    ],
    "image": [
        _make_table(
            "image-marks",
            "Bits right, in percent, with no error correction",
            "We Can Hide More Bits (Meta, 2025), table 5, on its own images.",
            "tool bits psnr clean jpeg_80 jpeg_50 resize_55",
            ("ChunkySeal", 1024, 44.29, 99.66, 88.89, 72.47, 99.31),
            ("VideoSeal", 256, 44.94, 99.92, 99.79, 98.74, 99.79),
            ("TrustMark", 100, 42.72, 99.90, 99.73, 99.05, 99.87),
        )
    ],
    "paper": [
        _make_table(
            "steganerv-attention",
            "StegaNeRV with 128×128 images",
            STEGANERV_SOURCE,
            "video clean_psnr video_psnr hidden_psnr hidden_psnr_without_attention",
            ("Beauty", 34.16, 34.17, 35.57, 34.24),
            ("Bosphorus", 35.52, 35.59, 34.71, 34.56),
            ("Honeybee", 39.72, 39.72, 36.38, 35.29),
            ("Jockey", 35.66, 35.70, 34.96, 33.10),
            ("ShakeNDry", 35.84, 35.88, 33.79, 31.45),
        ),
        _make_table(
            "foveated-losses",
            "Foveated steganography at 256×256",
            "Foveation Improves Payload Capacity in Steganography (2025): two hours on an RTX 4090.",
            "loss bits bits_right psnr ssim lpips metameric",
            ("mse", 200, 100.0, 28.37, 0.868, 0.205, 0.0072),
            ("metameric", 200, 99.98, 31.47, 0.887, 0.129, 0.0017),
            ("mse", 500, 99.97, 27.56, 0.835, 0.261, 0.0077),
        ),
    ],
}
