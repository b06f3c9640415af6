"""Where the shipped configs and the demo's images are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries them inside the package; a checkout keeps them at its root.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]

CONFIGS = _ROOT / "configs"
EMOJI_CAPTIONS = _ROOT / "data" / "emoji" / "captions.jsonl"
