"""Find equal programs by hash, and near-duplicates by one-permutation MinHash of their class tokens."""

import hashlib
import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_codenet.tokenization.sequences import expand_ragged_indices

SIGNATURE_SIZE = 32
_SHINGLE_LENGTH = 24
_EMPTY_BIN = 0xFFFF
_MIN_SIMILARITY = 0.75
_MIN_MATCHING_BINS = 12  # shorter programs are similar by chance
# One changed token in the middle of 120 leaves 0.6 of the shingles. Unrelated programs rarely share as many.
_MIN_EDITED_SIMILARITY = 0.6
_PACKED_EMPTY_BIN = 0xF
_BAND_COUNT = 32
_QUERY_CHUNK_SIZE = 1_000


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8])


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash_text, texts), np.uint64)


def hash_column(column: pa.ChunkedArray) -> np.ndarray:
    batches = pa.table({"text": column}).to_batches(10_000)
    return hash_texts(text for batch in batches for text in batch["text"].to_pylist())


def find_duplicates(content_hashes: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """Return a mask of repeated elements. Of equal elements, the lowest priority value is not marked."""
    order = np.lexsort((priorities, content_hashes))
    is_duplicate = np.zeros(len(order), bool)
    is_duplicate[order[1:]] = content_hashes[order[1:]] == content_hashes[order[:-1]]
    return is_duplicate


def find_cross_split_duplicates(content_hashes: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that repeat a row of a later split (0 train, 1 validation, 2 test)."""
    is_duplicate = np.zeros(len(splits), bool)
    for later_split in (1, 2):
        is_duplicate |= (splits < later_split) & np.isin(
            content_hashes, content_hashes[splits == later_split]
        )
    return is_duplicate


def compute_signatures(texts: list[str]) -> np.ndarray:
    """Return the MinHash signature of each class-token text, with shape (text_count, SIGNATURE_SIZE)."""
    token_lists = pc.split_pattern(pa.array(texts, pa.string()), " ")
    tokens = token_lists.flatten().dictionary_encode()
    codes = np.array([zlib.crc32(token.encode()) for token in tokens.dictionary.to_pylist()], np.uint32)
    shingle_hashes = _hash_shingles(codes[tokens.indices.to_numpy()])

    text_indices = np.repeat(np.arange(len(texts)), token_lists.value_lengths().to_numpy())
    first_text_indices = text_indices[: len(shingle_hashes)]
    is_within_text = first_text_indices == text_indices[_SHINGLE_LENGTH - 1 :]
    bins = first_text_indices * SIGNATURE_SIZE + shingle_hashes % SIGNATURE_SIZE
    minimums = np.full(len(texts) * SIGNATURE_SIZE, 0xFFFFFFFF, np.uint32)
    np.minimum.at(minimums, bins[is_within_text], shingle_hashes[is_within_text] // SIGNATURE_SIZE)
    return minimums.astype(np.uint16).reshape(len(texts), SIGNATURE_SIZE)


def cluster_near_duplicates(signatures: np.ndarray) -> np.ndarray:
    """Return, for each signature, the lowest index among its direct and transitive near-duplicates."""
    edges = []
    for band in np.ascontiguousarray(signatures).view(np.uint64).T:  # four bins each
        order = np.argsort(band, kind="stable")
        in_same_bucket = np.flatnonzero(band[order[1:]] == band[order[:-1]])
        for chunk in np.array_split(in_same_bucket, len(in_same_bucket) // 100_000 + 1):
            pairs = np.stack([order[chunk], order[chunk + 1]]).astype(np.int32)
            edges.append(pairs[:, _are_similar(signatures[pairs[0]], signatures[pairs[1]], _MIN_SIMILARITY)])
    left, right = np.hstack(edges)

    roots = np.arange(len(signatures), dtype=np.int32)
    while len(left):
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(roots, shortened := roots[roots]):
            roots = shortened
        is_unmerged = roots[left] != roots[right]
        left, right = roots[left[is_unmerged]], roots[right[is_unmerged]]
    return roots


def pack_signatures(signatures: np.ndarray) -> np.ndarray:
    """Keep four bits of each bin, as b-bit MinHash does. Return 16 bytes for each signature."""
    bins = np.where(signatures == _EMPTY_BIN, _PACKED_EMPTY_BIN, signatures % _PACKED_EMPTY_BIN).astype(
        np.uint8
    )
    return bins[:, ::2] << 4 | bins[:, 1::2]


def find_edited_copies(packed_queries: np.ndarray, packed_references: np.ndarray) -> np.ndarray:
    """Return a mask of the query signatures that are similar to a reference signature."""
    queries, references = _unpack_signatures(packed_queries), _unpack_signatures(packed_references)
    is_copy = np.zeros(len(queries), bool)
    rng = np.random.default_rng(0)
    for _ in range(_BAND_COUNT):
        # Only signatures that agree in a band of four bins are compared.
        band = rng.choice(SIGNATURE_SIZE, 4, replace=False)
        query_keys, reference_keys = (
            np.ascontiguousarray(signatures[:, band]).view(np.uint64)[:, 0]
            for signatures in (queries, references)
        )
        order = np.argsort(reference_keys)
        starts, ends = (
            np.searchsorted(reference_keys[order], query_keys, side) for side in ("left", "right")
        )
        # Short programs would all meet in the buckets of empty bins.
        pending = np.flatnonzero(~is_copy & ((queries[:, band] == _EMPTY_BIN).sum(1) <= 1))
        for chunk in np.array_split(pending, len(pending) // _QUERY_CHUNK_SIZE + 1):
            chunk_indices, offsets = expand_ragged_indices((ends - starts)[chunk])
            query_indices = chunk[chunk_indices]
            candidates = references[order[starts[query_indices] + offsets]]
            is_copy[
                query_indices[_are_similar(queries[query_indices], candidates, _MIN_EDITED_SIMILARITY)]
            ] = True
    return is_copy


def _unpack_signatures(packed: np.ndarray) -> np.ndarray:
    bins = np.stack([packed >> 4, packed & 0xF], axis=2).reshape(-1, SIGNATURE_SIZE).astype(np.uint16)
    bins[bins == _PACKED_EMPTY_BIN] = _EMPTY_BIN
    return bins


def _are_similar(left: np.ndarray, right: np.ndarray, min_similarity: float) -> np.ndarray:
    matching_count = ((left == right) & (left != _EMPTY_BIN)).sum(1)
    filled_count = ((left != _EMPTY_BIN) | (right != _EMPTY_BIN)).sum(1)
    return matching_count >= np.maximum(min_similarity * filled_count, _MIN_MATCHING_BINS)


def _hash_shingles(codes: np.ndarray) -> np.ndarray:
    """Hash every run of `_SHINGLE_LENGTH` codes, by combining the hashes of overlapping shorter runs."""
    hashes, run_length = codes, 1
    while run_length < _SHINGLE_LENGTH:
        shift = min(run_length, _SHINGLE_LENGTH - run_length)
        hashes = hashes[:-shift] * np.uint32(0x9E3779B1) + hashes[shift:]
        hashes ^= hashes >> 15
        run_length += shift
    return hashes
