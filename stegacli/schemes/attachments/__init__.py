"""The payload format for attached files, which video and model schemes share."""
