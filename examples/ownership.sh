#!/bin/sh
# Hide a logo in every frame, and sign the video. Usage: examples/ownership.sh VIDEO LOGO [TRAINING OPTIONS]
set -eu
video=$1
logo=$2
shift 2

stegacli fit "$video" -o clean.safetensors "$@"

# Each frame gets its own copy, so that the logo can be extracted from any single frame.
frame_count=$(stegacli info "$video" --json | python3 -c 'import json, sys; print(json.load(sys.stdin)["frames"])')
mkdir logos
for index in $(seq "$frame_count"); do
    cp "$logo" "logos/$index.${logo##*.}"
done
stegacli embed clean.safetensors --hide logos --sign "© 2027 Example Studio" -o mine.safetensors

stegacli render mine.safetensors -o frames/
stegacli reveal frames/frame-000001.png --decoder mine.decoder.safetensors -o from-one-frame 2>/dev/null

if stegacli reveal clean.safetensors --decoder mine.decoder.safetensors -o from-clean; then
    echo "The clean model revealed a logo." >&2
    exit 1
fi

# Anyone can make a decoder that outputs their own logo. The evidence is the signature, which needs your key.
stegacli render mine.safetensors -o upload.mp4
stegacli verify upload.mp4
