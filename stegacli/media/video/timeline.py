"""A common timeline for all streams of a file: it starts at 0, and continues across concatenations."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Stream

from stegacli.media.video.containers import convert_to_fraction

CONCATENABLE_FORMATS = ("mpegts", "mpeg")  # Files in these formats can be joined with `cat`.
# A DTS step between two packets that is outside this open interval starts a new recording.
CONTINUOUS_DTS_STEP_SECONDS = (-0.1, 10)


@dataclass(frozen=True)
class Timeline:
    origin_seconds: Fraction = Fraction(0)  # the file timestamp at which playback starts
    # By stream index, the seconds to add to the timestamps in each of the concatenated recordings.
    recording_offsets: Mapping[int, Sequence[Fraction]] = field(default_factory=dict)

    def demux_packets(
        self, container: InputContainer, streams: Sequence[Stream]
    ) -> Iterator["av.Packet[Any]"]:
        """Yield the packets of `streams` with timestamps on this timeline, until any demuxing error."""
        tracker = DiscontinuityTracker()
        # Subtitles are too sparse to reveal a discontinuity, so they use the latest offset of any stream.
        offset_seconds = Fraction(0)
        with suppress(av.FFmpegError):
            for packet in container.demux():
                if stream_offsets := self.recording_offsets.get(packet.stream_index):
                    recording_index = min(tracker.track_packet(packet), len(stream_offsets) - 1)
                    offset_seconds = stream_offsets[recording_index]
                if packet.stream in streams and packet.size:
                    _shift_timestamps(packet, offset_seconds - self.origin_seconds)
                    yield packet


def _shift_timestamps(packet: "av.Packet[Any]", shift_seconds: Fraction) -> None:
    shift = round(shift_seconds / (convert_to_fraction(packet.time_base) or 1))
    if packet.pts is not None:
        packet.pts += shift
    if packet.dts is not None:
        packet.dts += shift


class _TimeInterval(NamedTuple):
    start_seconds: Fraction
    end_seconds: Fraction


class DiscontinuityTracker:
    """Detects concatenated recordings from packet timestamps, and measures each one in each stream."""

    def __init__(self) -> None:
        # All three are keyed by stream index.
        self._previous_dts_seconds: dict[int, Fraction] = {}
        self._recording_indexes = Counter[int]()
        self._recording_intervals: dict[int, dict[int, _TimeInterval]] = defaultdict(dict)

    def track_packet(self, packet: "av.Packet[Any]") -> int:
        """Record the timestamps of `packet`, and return the index of the recording that it belongs to."""
        stream_index = packet.stream_index
        if packet.dts is None:
            return self._recording_indexes[stream_index]
        time_base = convert_to_fraction(packet.time_base)
        dts_seconds = packet.dts * time_base
        dts_step = dts_seconds - self._previous_dts_seconds.get(stream_index, dts_seconds)
        self._previous_dts_seconds[stream_index] = dts_seconds
        min_step, max_step = CONTINUOUS_DTS_STEP_SECONDS
        if not min_step < dts_step < max_step:
            self._recording_indexes[stream_index] += 1
        recording_index = self._recording_indexes[stream_index]

        packet_start = dts_seconds if packet.pts is None else packet.pts * time_base
        packet_end = packet_start + (packet.duration or 0) * time_base
        intervals = self._recording_intervals[stream_index]
        start, end = intervals.get(recording_index, (packet_start, packet_start))
        intervals[recording_index] = _TimeInterval(min(start, packet_start), max(end, packet_end))
        return recording_index

    def compute_recording_offsets(self) -> dict[int, list[Fraction]]:
        """Return the value for `Timeline.recording_offsets`, which is empty if there is no discontinuity.

        Streams with the same number of recordings get the same offsets, so that they stay synchronized.
        """
        if not any(self._recording_indexes.values()):
            return {}
        return {
            stream_index: self._compute_offsets(len(intervals))
            for stream_index, intervals in self._recording_intervals.items()
        }

    def _compute_offsets(self, recording_count: int) -> list[Fraction]:
        streams = [
            intervals for intervals in self._recording_intervals.values() if len(intervals) == recording_count
        ]
        offsets = [Fraction(0)]
        for recording_index in range(1, recording_count):
            previous_end = max(intervals[recording_index - 1].end_seconds for intervals in streams)
            start = min(intervals[recording_index].start_seconds for intervals in streams)
            offsets.append(offsets[-1] + previous_end - start)
        return offsets
