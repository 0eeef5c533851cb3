"""Xet's storage, as its specification has it, for chunks that are not compressed."""

import hashlib
import struct

_CHUNK = 1 << 16
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


def as_xorb(content):
    """And its number of chunks. Each has a header: version, size, compression, size."""
    chunks = [content[at : at + _CHUNK] for at in range(0, len(content), _CHUNK)]
    packed = (struct.pack("<II", len(each) << 8, len(each) << 8) + each for each in chunks)
    return b"".join(packed), len(chunks)


def chunks_of(xorb):
    chunks, at = [], 0
    while at < len(xorb) and not xorb.startswith(b"XETBLOB", at):  # The footer, if it has one.
        size = int.from_bytes(xorb[at + 1 : at + 4], "little")
        chunks.append(xorb[at + 8 : at + 8 + size])
        at += 8 + size
    return chunks


def files_in(shard, xorbs):
    """By SHA-256. A shard is records of 48 bytes: a header, then each file with its ranges."""
    records = (shard[at : at + 48] for at in range(48, len(shard), 48))
    files = {}
    while not (header := next(records)).startswith(b"\xff" * 32):
        flags, count = struct.unpack_from("<II", header, 32)
        content = b""
        for _ in range(count):
            *words, _, _, start, end = struct.unpack("<4Q4I", next(records))
            content += b"".join(xorbs["".join(f"{word:016x}" for word in words)][start:end])
        for _ in range(count * bool(flags & _HAS_VERIFICATION) + bool(flags & _HAS_SHA256)):
            next(records)
        files[hashlib.sha256(content).hexdigest()] = content
    return files


def reconstruction(name, content, url):
    xorb, count = as_xorb(content)
    chunks = {"start": 0, "end": count}
    return {
        "offset_into_first_range": 0,
        "terms": [{"hash": name, "unpacked_length": len(content), "range": chunks}],
        "fetch_info": {
            name: [{"range": chunks, "url": url, "url_range": {"start": 0, "end": len(xorb) - 1}}]
        },
    }
