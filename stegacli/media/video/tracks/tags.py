"""Container metadata: the credits and chapters that a copy preserves, and the content that it omits."""

import re
from fractions import Fraction

from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from stegacli.media.tag_text import decode_escaped_tag
from stegacli.media.video.containers import convert_to_fraction
from stegacli.media.video.playback import CREDIT_TAGS, Chapter, PlaybackMetadata
from stegacli.media.video.tracks.remuxing import is_supported_track

TAG_ALIASES = {"author": "artist", "rights": "copyright", "displayname": "title"}
# These tags describe the source file rather than its content, so their omission is not reported.
TECHNICAL_TAG_PATTERN = re.compile(
    "brand|version|encode|software|creation|modification|duration|timecode|_rate|^wmf|^is|^has|^can"
    "|uid|material|platform|company_name|product_name|operational"
)
# A vendor prefix, or a suffix such as a language code.
TAG_AFFIX_PATTERN = re.compile(r"^com\.(apple\.quicktime|android)\.|[.-].*")


def read_credits(container: InputContainer) -> dict[str, str]:
    """Return the non-empty `CREDIT_TAGS` of `container`."""
    tags = {
        _normalize_tag_name(name): decode_escaped_tag(value) for name, value in container.metadata.items()
    }
    return {name: tags[name] for name in CREDIT_TAGS if tags.get(name)}


def read_chapters(container: InputContainer, origin_seconds: Fraction) -> tuple[Chapter, ...]:
    """Return the chapters of `container`, with times relative to `origin_seconds`."""
    chapters = []
    for chapter in container.chapters():
        time_base = convert_to_fraction(chapter["time_base"])
        start_ms = max(0, round(1000 * (chapter["start"] * time_base - origin_seconds)))
        end_ms = max(start_ms, round(1000 * (chapter["end"] * time_base - origin_seconds)))
        title = decode_escaped_tag(chapter["metadata"].get("title", ""))
        chapters.append(Chapter(start_ms, end_ms, title))
    return tuple(chapters)


def write_tags(output: OutputContainer, playback: PlaybackMetadata) -> None:
    """Write the credits and chapters of `playback` to `output`."""
    output.metadata.update(playback.credits)
    output.set_chapters(
        [
            {
                "id": chapter_id,
                "start": start_ms,
                "end": end_ms,
                "time_base": Fraction(1, 1000),
                "metadata": {"title": title},
            }
            for chapter_id, (start_ms, end_ms, title) in enumerate(playback.chapters, 1)
        ]
    )


def list_omitted_content(container: InputContainer, video_stream: Stream) -> list[str]:
    """Return descriptions of the layers, tracks and tags of `container` that a copy does not preserve."""
    descriptions = []
    if video_stream.disposition & Disposition.multilayer:
        descriptions.append("its second view or other layers (MV-HEVC)")

    track_types = [
        track.type
        for track in container.streams
        if track is not video_stream and not is_supported_track(track)
    ]
    if container.chapters() and "data" in track_types:
        track_types.remove("data")  # MP4 stores its chapters in one data track.
    descriptions += [f"its other {track_type} tracks" for track_type in sorted(set(track_types))]

    tag_names = {
        _normalize_tag_name(name)
        for name in container.metadata
        if not TECHNICAL_TAG_PATTERN.search(name.lower())
    }
    if omitted_tag_names := tag_names - set(CREDIT_TAGS):
        descriptions.append(f"its tags for {', '.join(sorted(omitted_tag_names))}")
    return descriptions


def _normalize_tag_name(name: str) -> str:
    base_name = TAG_AFFIX_PATTERN.sub("", name.lower())
    return TAG_ALIASES.get(base_name, base_name)
