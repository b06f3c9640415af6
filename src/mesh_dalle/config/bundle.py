"""Where the shipped configs, the demo's images and the sheets' font are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout keeps them at its root.
_ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]

CONFIGS = _ROOT / "configs"
EMOJI_CAPTIONS = _ROOT / "data" / "emoji" / "captions.jsonl"
FONT = _ROOT / "data" / "font" / "unifont.otf.xz"
