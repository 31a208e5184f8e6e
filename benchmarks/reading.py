"""Time and peak memory of `fsodbench data check` on a large generated dataset, and of tiling a large scene.

    python benchmarks/reading.py [--images 100000] [coco voc yolo scene]

Each image is a distinct small JPEG with seven objects (COCO's average). COCO's also carry a 24-point mask.
"""

import argparse
import io
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from usage import Usage, measure_process

WIDTH, HEIGHT = 64, 48
OBJECTS_PER_IMAGE = 7
CLASS_COUNT = 80
SCENE_PX = 12_000
TILE_PX = 512
DETECTIONS_PER_TILE = 100


def write_dataset(format: str, directory: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    for subset, numbers in (
        ("train", range(image_count * 9 // 10)),
        ("val", range(image_count * 9 // 10, image_count)),
    ):
        (directory / subset).mkdir()
        images = []
        annotations = []
        for number in numbers:
            jpeg = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (HEIGHT, WIDTH), np.uint8)).save(jpeg, "JPEG")
            stem = directory / subset / f"{number:012d}"
            stem.with_suffix(".jpg").write_bytes(jpeg.getvalue())
            labels = rng.integers(0, CLASS_COUNT, OBJECTS_PER_IMAGE).tolist()
            rows = list(zip(labels, rng.integers(1, 24, (OBJECTS_PER_IMAGE, 4)).tolist(), strict=True))
            if format == "coco":
                images.append(
                    {"id": number, "file_name": f"{stem.name}.jpg", "width": WIDTH, "height": HEIGHT}
                )
                annotations += [_format_coco_annotation(number, label, box) for label, box in rows]
            elif format == "voc":
                stem.with_suffix(".xml").write_text(_format_voc_xml(rows))
            else:
                stem.with_suffix(".txt").write_text(
                    "".join(_format_yolo_line(label, box) for label, box in rows)
                )
        if format == "coco":
            categories = json.dumps([{"id": label, "name": f"class {label}"} for label in range(CLASS_COUNT)])
            (directory / f"{subset}.json").write_text(
                f'{{"images": {json.dumps(images)}, "categories": {categories}, '
                f'"annotations": [{", ".join(annotations)}]}}'
            )
    (directory / "classes.txt").write_text("\n".join(f"class {label}" for label in range(CLASS_COUNT)))


def _format_coco_annotation(image: int, label: int, box: list[int]) -> str:
    mask = ", ".join(["123.45"] * 48)
    return f'{{"segmentation": [[{mask}]], "image_id": {image}, "category_id": {label}, "bbox": {box}}}'


def _format_voc_xml(rows: list[tuple[int, list[int]]]) -> str:
    objects = "".join(
        f"<object>\n<name>class {label}</name>\n<pose>Left</pose>\n<truncated>0</truncated>\n"
        f"<difficult>0</difficult>\n<bndbox>\n<xmin>{x}</xmin>\n<ymin>{y}</ymin>\n<xmax>{x + w}</xmax>\n"
        f"<ymax>{y + h}</ymax>\n</bndbox>\n</object>\n"
        for label, (x, y, w, h) in rows
    )
    return f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>"


def _format_yolo_line(label: int, box: list[int]) -> str:
    x, y, w, h = box
    return f"{label} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n"


def write_scene(path: Path) -> None:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8))
    noise.resize((SCENE_PX, SCENE_PX), Image.Resampling.NEAREST).save(path, compress_level=1)


def tile_scene(path: Path) -> None:
    """Load every tile and merge synthetic detections: a tiled prediction without the detector."""
    from fsodbench.data.imaging.images import load_image, read_image_info
    from fsodbench.data.transforms.tiling import tile_images
    from fsodbench.types import Detections, ImageSet, Objects

    tiling = tile_images(ImageSet(("thing",), (read_image_info(path),), Objects.of()), TILE_PX, 0.2)
    for image in tiling.tiles.images:
        load_image(image)
    rng = np.random.default_rng(0)
    tiles = np.repeat(np.arange(len(tiling.tiles.images)), DETECTIONS_PER_TILE)
    corners = rng.uniform(-20, TILE_PX - 20, (len(tiles), 2))
    boxes = np.hstack([corners, corners + 40]).clip(0, TILE_PX)
    tiling.merge_detections(Detections.of(tiles, tiles * 0, boxes, rng.random(len(tiles))))


def format_usage(usage: Usage) -> str:
    return f"{usage.wall_s:5.1f} s  {usage.cpu_s:5.1f} CPU s  {usage.peak_mib:5.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["coco", "voc", "yolo", "scene"])
    parser.add_argument("--images", type=int, default=100_000)
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as directory:
            if case == "scene":
                write_scene(scene := Path(directory, "scene.png"))
                path_setup = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})"
                usage = measure_process(
                    "-c", f"{path_setup}; import reading; reading.tile_scene(sys.argv[1])", scene
                )
                print(f"scene {format_usage(usage)}  {SCENE_PX} x {SCENE_PX}", flush=True)
                continue
            write_dataset(case, Path(directory), options.images)
            sheet = Path(directory, "sheet.jpg")
            usage = measure_process("-m", "fsodbench", "data", "check", directory, "--json", "--sheet", sheet)
            report = json.loads(usage.output)
            counts = f"{report['images']:,} images, {report['objects']:,} objects"
            print(f"{report['format']:5} {format_usage(usage)}  {counts}", flush=True)


if __name__ == "__main__":
    main()
