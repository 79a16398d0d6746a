"""The image suite: image watermarks of stegacli and of third-party tools."""
