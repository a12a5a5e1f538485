"""What differs between two GGUF models, however each is cut into shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quantledger.formats.gguf_header import Header, TensorInfo
from quantledger.formats.spans import Span, digest_pair, thread_pool


@dataclass(frozen=True)
class TensorPair:
    """The two tensors of one name, and the sha256 of each one's bytes."""

    old: TensorInfo
    new: TensorInfo
    old_sha256: str
    new_sha256: str

    @property
    def differences(self) -> list[str]:
        differs = {
            "type": self.old.type_id != self.new.type_id,
            "shape": self.old.shape != self.new.shape,
            "data": self.old_sha256 != self.new_sha256,
        }
        return [what for what, found in differs.items() if found]


@dataclass(frozen=True)
class TensorDiff:
    added: list[TensorInfo]
    removed: list[TensorInfo]
    changed: list[TensorPair]
    identical: list[TensorPair]

    @property
    def differing(self) -> list[str]:
        tensors = [*(pair.new for pair in self.changed), *self.added, *self.removed]
        return [tensor.name for tensor in tensors]


def diff_tensors(
    old: Mapping[str, TensorInfo],
    new: Mapping[str, TensorInfo],
    threads: int,
    progress: Callable[[float, float], None] | None = None,
) -> TensorDiff:
    def compare(name: str) -> TensorPair:
        digests = digest_pair([Span.of(old[name])], [Span.of(new[name])])
        return TensorPair(old[name], new[name], *digests)

    shared = [name for name in new if name in old]
    done, total = 0, sum(new[name].size for name in shared)
    pairs = {}
    with thread_pool(threads) as pool:
        for pair in pool.map(compare, sorted(shared, key=lambda name: -new[name].size)):
            pairs[pair.new.name] = pair
            done += pair.new.size
            if progress:
                progress(done, total)
    return TensorDiff(
        added=[tensor for name, tensor in new.items() if name not in old],
        removed=[tensor for name, tensor in old.items() if name not in new],
        changed=[pairs[name] for name in shared if pairs[name].differences],
        identical=[pairs[name] for name in shared if not pairs[name].differences],
    )


def differing_keys(old: Header, new: Header) -> list[str]:
    """Those that only one has, or whose value or type differs. Their order does not count."""
    before, after = old.metadata.encoded, new.metadata.encoded
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]
