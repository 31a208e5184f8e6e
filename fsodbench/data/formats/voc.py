"""Pascal VOC XML, as the devkit, LabelImg, CVAT, Roboflow and DIOR write it."""

import math
from codecs import BOM_UTF8
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from fsodbench.data.boxes import compute_rotated_extents
from fsodbench.data.files import MAX_NESTING, LimitError, read_bytes
from fsodbench.data.formats.rows import (
    Box,
    LabelFile,
    Parser,
    Row,
    compute_extent,
    parse_flag,
    parse_numbers,
    parse_optional_number,
)

MAX_ELEMENTS = 1_000_000
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROLABELIMG_TAGS = ("cx", "cy", "w", "h", "angle")
_ORIENTED_CORNER_TAGS = [
    f"{axis}_{side}_{end}" for side in ("left", "right") for end in ("top", "bottom") for axis in "xy"
]


def parse_label_file(path: str) -> LabelFile:
    """Parse the `<object>` children of `<annotation>`. A `<part>` is not an object."""
    try:
        root, lines = _parse_xml(path)
    except (expat.ExpatError, ValueError, LookupError) as error:  # The last two: an unknown encoding.
        return LabelFile(errors=[(getattr(error, "lineno", None), f"Not valid XML: {error}.")])
    if root.tag != "annotation":
        return LabelFile(errors=[(1, f"Expected <annotation> but found <{root.tag}>.")])
    parsed = LabelFile(image_name=root.findtext("filename", "").strip())
    if (size := root.find("size")) is not None:
        parsed.width, parsed.height = (
            _parse_dimension(size.findtext("width", "")),
            _parse_dimension(size.findtext("height", "")),
        )
    for element, line in zip(root.findall("object"), lines, strict=True):
        try:
            parsed.rows.append(_parse_object(element))
            parsed.lines.append(line)
            parsed.scores.append(element.findtext("score") or element.findtext("confidence"))
        except ValueError as error:
            parsed.errors.append((line, f"An object cannot be read: {error}."))
    return parsed


def _parse_object(element: Element) -> Row:
    name = element.findtext("name", "")
    if not name.strip():
        raise ValueError("it has no <name>")
    return name, _parse_box(element), parse_flag(element.findtext("difficult"))


def _parse_box(element: Element) -> Box:
    """Return the object's box or, if it is rotated, its axis-aligned extent."""
    if (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = parse_numbers([box.findtext(corner, "") for corner in _CORNER_TAGS])
        return _rotate_box((x1, y1, x2, y2), math.radians(_parse_rotation_deg(element)))
    if (box := element.find("robndbox")) is None:
        raise ValueError("it has no <bndbox>")
    if box.find(_ORIENTED_CORNER_TAGS[0]) is not None:  # DIOR
        return compute_extent(parse_numbers([box.findtext(corner, "") for corner in _ORIENTED_CORNER_TAGS]))
    x, y, width, height, angle_rad = parse_numbers([box.findtext(tag, "") for tag in _ROLABELIMG_TAGS])
    return _rotate_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), angle_rad)


def _parse_rotation_deg(element: Element) -> float:
    """Return CVAT's `rotation` attribute, which FiftyOne exports as a child of `<object>`."""
    text = element.findtext("rotation")
    if (attributes := element.find("attributes")) is not None:
        text = attributes.findtext("attribute[name='rotation']/value", text)
    return parse_optional_number(text) or 0.0


def _rotate_box(box: Box, angle_rad: float) -> Box:
    return tuple(compute_rotated_extents(np.array(box), angle_rad).tolist()) if angle_rad else box


def _parse_dimension(text: str) -> int:
    try:
        return min(max(0, round(float(text))), 2**31)
    except (ValueError, OverflowError):
        return 0


def _parse_xml(path: str) -> tuple[Element, list[int]]:
    """Return the root and each object's line. ElementTree's parser drops lines and expands entities."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    content = read_bytes(path)
    document = content.removeprefix(BOM_UTF8).lstrip()  # XML forbids blank lines before its declaration.
    skipped_lines = content.count(b"\n", 0, len(content) - len(document))
    lines: list[int] = []
    depth = element_count = 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, element_count
        depth += 1
        element_count += 1
        if depth > MAX_NESTING:
            raise LimitError(f"{path} is nested more than {MAX_NESTING} levels deep.")
        if element_count > MAX_ELEMENTS:
            raise LimitError(f"{path} has more than the limit of {MAX_ELEMENTS:,} XML elements.")
        if depth == 2 and tag == "object":
            lines.append(parser.CurrentLineNumber + skipped_lines)
        builder.start(tag, attributes)

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def reject_declaration(*_: object) -> None:
        raise LimitError(
            f"{path} declares an XML entity or default, which is unsupported; remove its DOCTYPE."
        )

    parser.buffer_text = True
    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.AttlistDeclHandler = reject_declaration
    try:
        parser.Parse(document, True)
    finally:
        parser.StartElementHandler = None  # It refers to the parser; a cycle would keep every tree alive.
    return builder.close(), lines


PARSER = Parser(parse_label_file)
