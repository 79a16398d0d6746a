"""The one list of schemes."""

from collections.abc import Iterator
from contextlib import contextmanager

from stegacli.errors import InputError
from stegacli.schemes.carriers import CarrierType
from stegacli.schemes.fingerprint.scheme import FingerprintScheme
from stegacli.schemes.image.codec import ImageCodec
from stegacli.schemes.image.codec_scheme import CodecScheme
from stegacli.schemes.image.dct_qim.codec import DctQimCodec
from stegacli.schemes.image.learned.scheme import LearnedScheme
from stegacli.schemes.image.robust_scheme import RobustScheme
from stegacli.schemes.image.spread_spectrum.codec import SpreadSpectrumCodec
from stegacli.schemes.image.syndrome_trellis.scheme import SyndromeTrellisScheme
from stegacli.schemes.model.attachment_scheme import WeightQimScheme
from stegacli.schemes.model.hidden_image_scheme import HiddenImageScheme
from stegacli.schemes.protocols import Scheme
from stegacli.schemes.video.data_qim.scheme import DataQimScheme
from stegacli.schemes.video.text_watermark.scheme import TextWatermarkScheme

# Schemes detect, erase and embed in this order. Image levels go from the most capacity to the least, a
# model's weights change before its layers, and a video's files are embedded on top of its signature.
_SCHEMES: list[Scheme] = [
    SyndromeTrellisScheme(),
    RobustScheme("dct_qim", DctQimCodec()),
    RobustScheme("spread_spectrum", SpreadSpectrumCodec()),
    LearnedScheme(),
    HiddenImageScheme("analog_jscc", uses_unet=False),
    HiddenImageScheme("steganerv", uses_unet=True),
    WeightQimScheme(),
    FingerprintScheme(),
    TextWatermarkScheme(),
    DataQimScheme("upload"),
    DataQimScheme("none"),
]


def get_schemes(carrier_type: CarrierType | None = None) -> list[Scheme]:
    """Return the schemes for `carrier_type`, or all of them."""
    return [scheme for scheme in _SCHEMES if carrier_type is None or carrier_type in scheme.carrier_types]


def get_scheme(name: str) -> Scheme:
    return next(scheme for scheme in _SCHEMES if scheme.name == name)


def get_level_scheme(carrier_type: CarrierType, level: str) -> Scheme:
    """Return the scheme that `--survive level` selects for `carrier_type`."""
    schemes_by_level = {scheme.level: scheme for scheme in get_schemes(carrier_type) if scheme.level}
    if level not in schemes_by_level:
        raise InputError(
            f"there is no level {level} for {carrier_type}s",
            f"Use --survive with one of: {', '.join(schemes_by_level)}.",
        )
    return schemes_by_level[level]


def get_image_codecs() -> dict[str, ImageCodec]:
    """Return the codecs of the image levels, by level."""
    return {scheme.codec.name: scheme.codec for scheme in _SCHEMES if isinstance(scheme, CodecScheme)}


@contextmanager
def register_scheme(scheme: Scheme) -> Iterator[None]:
    """Add `scheme` from outside the package. Every command uses it until the block ends."""
    for other in _SCHEMES:
        has_same_level = scheme.level and scheme.level == other.level
        if scheme.name == other.name or (has_same_level and scheme.carrier_types & other.carrier_types):
            raise ValueError(f"scheme {scheme.name!r} has the name or the level of scheme {other.name!r}")
    _SCHEMES.append(scheme)
    try:
        yield
    finally:
        _SCHEMES.remove(scheme)
