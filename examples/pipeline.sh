#!/bin/sh
# Send a directory to someone else inside an image. Usage: examples/pipeline.sh COVER DIRECTORY
set -eu
cover=$1
directory=$2

stegacli key new -o sender.key
stegacli key export --key sender.key --for images -o reader.key

tar cz -C "$directory" . | stegacli image-embed "$cover" --file - --survive none --key sender.key -o - >sent.png

mkdir received
stegacli image-reveal - --key reader.key <sent.png | tar xz -C received
diff -r "$directory" received
echo "received/ is an exact copy of $directory."
