"""The content of a video file other than its frames: audio, subtitles, chapters and credits."""
