"""What to do with a list of URLs: the img2dataset command for this very file."""

import os
import shlex
from contextlib import suppress

from mesh_dalle.datasets.build.settings import SourceOptions
from mesh_dalle.datasets.build.sources import json_files, parquet, tables
from mesh_dalle.datasets.build.sources.columns import NoColumn, caption_columns, image_column

# Its defaults drop the captions, and shrink each image into a white square of 256 pixels.
_KEEP_EVERYTHING = ("--output_format", "webdataset", "--resize_mode", "keep_ratio", "--resize_only_if_bigger", "True")
_SHORTER_SIDE = 512
_TABLES = {",": "csv", "\t": "tsv"}


def _table(path: str, options: SourceOptions) -> tuple[str, list[str], str]:
    delimiter, (image, captions, _), header, first_line = tables.find_layout(path, options)
    if len(header) == 1 and not header[0]:
        return "txt", ["url"], ""
    to_do = []
    if delimiter not in _TABLES:
        to_do.append("save it with commas")
    if first_line > 2:
        to_do.append("delete the lines above its header")
    if not header[image]:
        caption = captions[0] if captions else int(image == 0)
        header = [{image: "url", caption: "caption"}.get(n, f"column{n + 1}") for n in range(len(header))]
        between = "tabs" if delimiter == "\t" else "commas"
        to_do.append(f"add a first line of the names {' '.join(header)}, with {between} between")
    return _TABLES.get(delimiter, "csv"), header, f" First {', and '.join(to_do)}." if to_do else ""


def advice(path: str, options: SourceOptions) -> str:
    suffix, first = os.path.splitext(path)[1].lower(), ""
    if suffix == ".parquet":
        kind, names = "parquet", parquet.column_names(path)
    elif suffix in json_files.SUFFIXES:
        kind, names = json_files.form_and_keys(path, options)
    else:
        kind, names, first = _table(path, options)
    out, flags = f"{os.path.splitext(path)[0]}-images", []
    with suppress(NoColumn):
        flags += ["--url_col", names[image_column(names, options)]]
        flags += [word for column in caption_columns(names, options)[:1] for word in ("--caption_col", names[column])]
    command = ["img2dataset", "--url_list", path, "--input_format", kind, *flags, *_KEEP_EVERYTHING]
    then = out if "--caption_col" in flags else f"{out} and --no-captions"
    return (
        f"{path} lists URLs, not files. Download the images with img2dataset (pip install img2dataset), and then give "
        f"{then} here.{first}\n  {shlex.join([*command, '--image_size', str(_SHORTER_SIDE), '--output_folder', out])}"
    )
