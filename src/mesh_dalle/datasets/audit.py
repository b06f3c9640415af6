"""What is wrong with the pictures and captions of a dataset whose records are sound."""

from collections import Counter
from itertools import islice
from typing import Any

import numpy as np

from mesh_dalle.datasets.build import identity
from mesh_dalle.datasets.build.conversion import stored_identity
from mesh_dalle.datasets.build.near_copies import Thumbnails
from mesh_dalle.datasets.manifest import Manifest
from mesh_dalle.datasets.tokenizer import Tokenizer

_CAPTIONS_COUNTED = 200_000  # beyond that many different ones, the rarer half is forgotten
_COMMONEST, _SUSPECTS_OF_A_KIND, _SHOWN_OF_A_GROUP = 10, 16, 4
_MANY_CAPTIONS, _COMMON_SHARE, _COMMON_COUNT = 11, 0.01, 10  # CUB has ten captions for each bird

_AGAIN = "build again in another --out"
_ADVICE = {
    "duplicates": f"are stored more than once. To merge them, give this dataset as a source and {_AGAIN}.",
    "leaked": f"held-out pictures have a copy in training, which flatters every figure. From the sources, {_AGAIN}.",
    "near_copies": "have a near copy, so training sees them more often. To stop that, keep one in the sources.",
    "blank": "are of one colour. Delete them from the sources or, if white on transparent, use --background black.",
    "many_captions": "have over ten captions, as a placeholder picture does. Delete any such from the sources.",
    "commonest_caption": "share the commonest caption. Unless it is a class, give them captions that differ.",
    "much_cropped": f"lost over a quarter to cropping. To keep them whole, {_AGAIN} with --fit pad.",
    "enlarged": f"were enlarged, and so are blurred. Use larger files, or {_AGAIN} at a smaller size.",
}


class Audit:
    """It takes the records in the order of `Manifest.all_shards`, and numbers them from 0."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None) -> None:
        self._manifest, self._tokenizer, self._thumbnails = manifest, tokenizer, Thumbnails()
        self._digests, self._counts, self._lost = bytearray(), Counter[str](), 0.0
        self._captions, self._per_image = Counter[str](), Counter[int]()
        self.suspects: dict[str, list[int]] = {"blank": [], "many captions": []}

    def close(self) -> None:
        self._thumbnails.close()

    def captions_of(self, ids: list[list[int]]) -> list[str]:
        """Without the copies that BPE dropout stores."""
        return list(dict.fromkeys(self._tokenizer.decode(each) for each in ids if each)) if self._tokenizer else []

    def add(self, features: dict[str, Any], pixels: np.ndarray, captions: list[str]) -> None:
        if self._manifest.has_identities:
            known, fit = (
                identity.Identity.unpacked(features[identity.FEATURE][0]),
                self._manifest.build["recipe"]["fit"],
            )
            self._lost += known.share_cropped(self._manifest.size, fit)
            self._counts["much_cropped"] += known.share_cropped(self._manifest.size, fit) > identity.MUCH_CROPPED
            self._counts["enlarged"] += known.is_enlarged(self._manifest.size, fit)
        else:
            known = stored_identity(features["image"][0])
        for kind, holds in {
            "blank": identity.is_blank(pixels),
            "many captions": len(captions) >= _MANY_CAPTIONS,
        }.items():
            self._counts[kind] += holds
            if holds and len(self.suspects[kind]) < _SUSPECTS_OF_A_KIND:
                self.suspects[kind].append(self._per_image.total())
        self._thumbnails.add(known.thumbnail)
        self._digests += known.digest[:8]
        self._per_image[len(captions)] += 1
        self._captions.update(captions)
        if len(self._captions) > _CAPTIONS_COUNTED:
            self._captions = Counter(dict(self._captions.most_common(_CAPTIONS_COUNTED // 2)))

    def _copies(self) -> dict[str, int]:
        groups, training = self._thumbnails.groups(), self._manifest.records("train")
        sizes = np.bincount(groups)
        for number, group in enumerate(islice(np.flatnonzero(sizes > 1), _SUSPECTS_OF_A_KIND), 1):
            self.suspects[f"copies {number}"] = np.flatnonzero(groups == group)[:_SHOWN_OF_A_GROUP].tolist()
        held_out = np.flatnonzero(np.isin(groups[training:], groups[:training])) + training
        chained = np.flatnonzero(np.isin(groups[:training], groups[training:]))
        return {
            "near_copies": int(sizes[sizes > 1].sum()),
            "duplicates": len(groups) - len(np.unique(np.frombuffer(self._digests, np.uint64))),
            "leaked": int(self._thumbnails.near_any(held_out, chained).sum()),
        }

    def report(self) -> dict[str, Any]:
        """A figure is None where the records do not hold what it needs."""
        images, counts, is_known = self._per_image.total(), self._counts, self._manifest.has_identities
        commonest = self._captions.most_common(_COMMONEST)
        report: dict[str, Any] = self._copies() | {
            "blank": counts["blank"],
            "blank_images": self._manifest.build.get("blank_images", []),
            "captions_per_image": dict(sorted(self._per_image.items())),
            "many_captions": counts["many captions"],
            "commonest_captions": [{"caption": caption, "images": count} for caption, count in commonest],
            "share_cropped": self._lost / images if is_known else None,
            "much_cropped": counts["much_cropped"] if is_known else None,
            "enlarged": counts["enlarged"] if is_known else None,
        }
        most = commonest[0][1] if commonest else 0
        found = report | {"commonest_caption": most if most >= max(_COMMON_COUNT, _COMMON_SHARE * images) else 0}
        if self._manifest.is_pixel_art:  # which enlarging does not blur
            found["enlarged"] = 0
        advice = {key: f"{found[key]:,} of {images:,} {text}" for key, text in _ADVICE.items() if found[key]}
        if "leaked" in advice:
            advice["leaked"] = f"{found['leaked']:,} of {self._manifest.records('eval'):,} {_ADVICE['leaked']}"
        return report | {"advice": advice}
