"""Flickr8k and Flickr30k token files, `name.jpg#0<TAB>caption`: tables with no header, whose names are numbered."""

import re

_CAPTION_NUMBER = re.compile(r"#\d+\s*$")


def without_number(name: str) -> str:
    return _CAPTION_NUMBER.sub("", name)
