"""Mutation fuzzing of the parsers. For a long run: python tests/fuzz.py model 600"""

import itertools
import json
import os
import random
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from support import GOLDEN_DIRECTORY, read_safetensors

import stegacli
from stegacli import Key, StegaError
from stegacli.coding import lattice, payload_format
from stegacli.schemes.attachments import bundle
from stegacli.schemes.model.weight_qim import lattice as weight_lattice

KEY = Key(bytes(range(32)))
MODEL_NAMES = ["v1", "v2", "v1.int8", "v1.signed", "v1.paper", "v3.compact"]
BOUNDARY_INTEGERS = [
    0, 1, -1, 2, 3, 4, 5, 8, 16, 127, 255, 256, 1024, 8192, 250_000, 2**31 - 1, 2**31, 2**63 - 1,
]  # fmt: skip
JSON_VALUES = [
    *BOUNDARY_INTEGERS, 2**70, 0.5, float("nan"), None, True, "", "grid", "nerv", "int8", "../a", "\x1b[2J",
    [], {},
]  # fmt: skip
DTYPES = ["?", "u1", "i1", "i4", "i8", "u8", "f2", "f4", "f8"]
SLOW_CASE_SECONDS = 10


def mutate_bytes(data, rng):
    """Return `data` with one to four ranges replaced, inserted or deleted, mostly near its start."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        max_offset = min(len(data), rng.choice([4, 64, 4096, len(data)]))
        offset = rng.randint(0, max_offset)
        replacement = rng.choice([rng.randbytes(rng.randint(0, 4)), b"\0", b"/", b"..", b"9" * 9, data[:9]])
        replaced_length = rng.choice([len(replacement), len(replacement), 0, 1, 100])
        data[offset : offset + replaced_length] = replacement
    return bytes(data)


def mutate_json(node, rng):
    """Delete, duplicate or replace one descendant of `node` in place, or return a replacement for `node`."""
    has_children = isinstance(node, dict | list) and len(node) > 0
    if not has_children or rng.random() < 0.05:
        if rng.random() < 0.7 or type(node) is not int:
            return rng.choice(JSON_VALUES)
        return node + rng.randint(-2, 2)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    selector = rng.random()
    if selector < 0.08:
        del node[key]
    elif selector < 0.2 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = mutate_json(node[key], rng)
    return node


def mutate_tensor(tensor, rng):
    mutation = rng.choice(["cast", "reshape", "widen and set one", "set all", "set one"])
    tensor = np.atleast_1d(tensor).copy()
    with np.errstate(all="ignore"):
        if mutation == "cast":
            return tensor.astype(rng.choice(DTYPES))
        if mutation == "reshape":
            variants = [tensor.ravel(), tensor[:0], tensor[1:], tensor[None], tensor.sum()]
            return np.array(rng.choice(variants), order="C")
        if mutation == "widen and set one":
            tensor = tensor.astype("f8" if tensor.dtype.kind == "f" else "i8")
        value = np.array(rng.choice([*BOUNDARY_INTEGERS, 1e30, 1e300, -0.5, np.inf])).astype(tensor.dtype)
        if tensor.size:
            index = slice(None) if mutation == "set all" else rng.randrange(tensor.size)
            tensor.flat[index] = value
    return tensor


def write_mutated_file(golden_name, rng):
    """Copy a golden file with a mutation of its header, its tensors or its bytes, and return the path."""
    header, tensors = read_safetensors(GOLDEN_DIRECTORY / f"{golden_name}.safetensors")
    selector = rng.random()
    if selector < 0.35:
        header = mutate_json(header, rng)
    elif selector < 0.85:
        candidate_names = [name for name in sorted(tensors) if "network" not in name or rng.random() < 0.1]
        for name in rng.choices(candidate_names, k=rng.randint(1, 2)):
            tensors[name] = mutate_tensor(tensors[name], rng)
    data = safetensors.numpy.save(tensors, {"stegacli": json.dumps(header)})
    if selector >= 0.85:
        data = mutate_bytes(data, rng)
    path = Path("fuzzed.safetensors")
    path.write_bytes(data)
    return path


def fuzz_model(rng):
    model_path = write_mutated_file(rng.choice(MODEL_NAMES), rng)
    stegacli.info(model_path)
    output_path = rng.choice(["out.mkv", "out.mp4"])
    stegacli.render(model_path, output_path, frames=rng.choice([None, slice(1, 2)]), force=True)
    stegacli.reveal(model_path, key=KEY, force=True)


def fuzz_decoder(rng):
    model_name = rng.choice(["v1", "v1", "v1.paper"])
    decoder_path = write_mutated_file(f"{model_name}.decoder", rng)
    stegacli.reveal(GOLDEN_DIRECTORY / f"{model_name}.safetensors", decoder=decoder_path, key=KEY, force=True)


def fuzz_payload(rng):
    payload = rng.choice([stegacli.Bits("01101"), "é" * 99, "text", bytes(999), rng.randbytes(9)])
    packed = payload_format.pack_payload(payload)
    soft_bits = 1 - 2 * lattice.encode_message(packed).astype(np.float32)
    if rng.random() < 0.01:
        channel_gains = rng.choices([1, 1, 1, 1, 0, -1], k=len(soft_bits))
        packed = lattice.decode_message(soft_bits * channel_gains) or b""
    assert isinstance(payload_format.unpack_payload(mutate_bytes(packed, rng)), payload_format.Payload)


def fuzz_attachments(rng):
    packed = bundle.pack_files({"a/b.txt": b"text" * 9, "a/empty/": b"", "é": b"", "c": rng.randbytes(20)})
    if rng.random() < 0.01:
        weights = np.random.default_rng(0).normal(size=1024).astype(rng.choice(["f2", "f4"]))
        weight_lattice.embed_payload(weights, bytes(16), KEY.secret, packed)
        weights[rng.randrange(1024)] = rng.choice([0, 1, -60_000, 1e-7])
        with suppress(weight_lattice.DamagedAttachmentsError):
            assert weight_lattice.extract_payload(weights, KEY.secret) in (packed, None)
    archive = mutate_bytes(zlib.decompress(packed[1:], payload_format.RAW_DEFLATE_WBITS), rng)
    for name in bundle.unpack_files(payload_format.pack_payload(archive or b"\0")):
        assert "\0" not in name
        assert Path("/out", name).resolve().is_relative_to("/out")


TARGETS = {
    "model": fuzz_model,
    "decoder": fuzz_decoder,
    "payload": fuzz_payload,
    "attachments": fuzz_attachments,
}


def run_case(target_name, seed):
    """Return whether the mutated input was accepted. Any exception other than `StegaError` is a bug."""
    try:
        TARGETS[target_name](random.Random(seed))
    except StegaError:
        return False
    return True


def main(target_name, duration_seconds):
    deadline = time.monotonic() + duration_seconds
    accepted_count = 0
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for seed in itertools.count():
            start_time = time.monotonic()
            try:
                accepted_count += run_case(target_name, seed)
            except Exception as error:
                print(f"seed {seed}: {error!r:.200}", flush=True)
            if time.monotonic() > start_time + SLOW_CASE_SECONDS:
                print(f"seed {seed}: slow", flush=True)
            if start_time > deadline:
                break
    print(f"{target_name}: {seed + 1:,} inputs, {accepted_count:,} accepted")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
