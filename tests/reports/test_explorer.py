"""`fsodbench errors` on files, and its page in a browser."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from detection_cases import sample_detections, sample_truth, write_coco_file
from PIL import Image
from playwright.sync_api import expect

import fsodbench
from fsodbench.analysis.failures.analysis import MethodOutput, build_analysis
from fsodbench.analysis.metrics.matching import Convention
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

MARKUP = '</script><img src=x onerror="window.isInjected=1"> & #$x^{'
CLASSES = ("cat", MARKUP)
# Image, label, box, and the colour that identifies the object in a screenshot.
OBJECTS = [
    (0, 0, [20, 20, 32, 32], (255, 0, 0)),
    (0, 1, [110, 60, 160, 110], (0, 255, 0)),
    (1, 0, [150, 100, 162, 112], (0, 0, 255)),
    (1, 1, [10, 10, 120, 120], (255, 255, 0)),
]
BACKGROUND_COLOUR = (90, 90, 90)
_, _, BOXES, COLOURS = zip(*OBJECTS, strict=True)
DETECTIONS = {
    "a": Detections.of(
        [0, 0, 1, 1], [0, 1, 0, 0], [*BOXES[:2], BOXES[3], [170, 10, 190, 30]], [0.9, 0.6, 0.7, 0.2]
    ),
    "b": Detections.of([0, 1], [1, 0], BOXES[1:3], [0.8, 0.8]),
}


def write_truth(directory):
    images = []
    for index in range(2):
        canvas = Image.new("RGB", (200, 150), BACKGROUND_COLOUR)
        for image, _, box, colour in OBJECTS:
            if image == index:
                canvas.paste(colour, box)
        canvas.save(path := directory / f"photo #{index}.png")
        images.append(ImageInfo(index, path.name, 200, 150, path))
    return ImageSet(CLASSES, tuple(images), Objects.of(*list(zip(*OBJECTS, strict=True))[:3]))


@pytest.fixture(scope="module")
def explorer_url(tmp_path_factory):
    """Of a directory that was moved after it was written, and whose source images are deleted."""
    directory = tmp_path_factory.mktemp("explorer")
    (directory / "source").mkdir()
    maps = {(0, 0): np.full((3, 4), 255, np.uint8)}
    outputs = {
        "a": MethodOutput(DETECTIONS["a"], None, maps, "attention"),
        MARKUP: MethodOutput(DETECTIONS["b"]),
    }
    analysis = build_analysis(MARKUP, write_truth(directory / "source"), Convention(), outputs, 0.5, [MARKUP])
    fsodbench.write_explorer(analysis, directory / "source/errors")
    shutil.move(directory / "source/errors", directory / "moved")
    shutil.rmtree(directory / "source")
    return (directory / "moved/index.html").as_uri()


def read_centre_colour(locator):
    screenshot = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return screenshot.getpixel((screenshot.width // 2, screenshot.height // 2))


def assert_crop_colours(page, expected):
    """The crops on the screen are, in order, centred on pixels of these colours."""
    expect(page.locator("#count")).to_have_text(f"1 to {len(expected)} of {len(expected)}")
    page.wait_for_load_state("networkidle")
    actual = [read_centre_colour(crop) for crop in page.locator(".crop svg").all()]
    np.testing.assert_allclose(actual, expected, atol=25)


def set_filters(page, **values):
    for name, value in values.items():
        control = page.locator(f"[name={name}]")
        with page.expect_navigation():
            if name in ("min", "max"):
                control.fill(value)
                control.blur()
            else:
                control.select_option(value)


def test_filters_show_the_right_crops(page, explorer_url):
    page.goto(explorer_url)
    assert_crop_colours(page, [COLOURS[3], COLOURS[3], BACKGROUND_COLOUR, COLOURS[2]])
    set_filters(page, max="0.5")
    assert_crop_colours(page, [BACKGROUND_COLOUR, COLOURS[2]])
    set_filters(page, max="", outcome="hit")
    assert_crop_colours(page, COLOURS[:2])
    set_filters(page, min="0.9")
    assert_crop_colours(page, COLOURS[:1])
    set_filters(page, min="", outcome="all", kind="object", **{"class": MARKUP})
    assert_crop_colours(page, [COLOURS[3], COLOURS[1]])
    set_filters(page, size="medium")
    assert_crop_colours(page, COLOURS[1:2])
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_comparison_shows_what_only_one_method_finds(page, explorer_url):
    page.goto(explorer_url)
    for view, index in {"0-1": 0, "1-0": 2, "neither": 3}.items():
        set_filters(page, view=view)
        expect(page.locator(".crop")).to_have_attribute("data-row", str(index))
        assert_crop_colours(page, [COLOURS[index]])
    set_filters(page, view="1-0", min="0.7")  # Only the second method has a score of 0.7 on object 1.
    assert_crop_colours(page, COLOURS[1:3])


def test_url_and_back_restore_the_filters_and_the_open_image(page, explorer_url):
    page.goto(explorer_url)
    values = {"view": "1", "class": MARKUP, "size": "medium", "outcome": "hit", "kind": "object"}
    values |= {"order": "smallest", "min": "0.25", "max": "0.85"}
    set_filters(page, **values)
    page.locator(".crop").click()
    expect(page.locator("#image-name")).to_have_text("photo #0.png")

    copy = page.context.new_page()
    copy.goto(page.url)
    for name, value in values.items():
        expect(copy.locator(f"[name={name}]")).to_have_value(value)
    expect(copy.locator("#image-name")).to_have_text("photo #0.png")
    copy.keyboard.press("Escape")
    copy.wait_for_url(lambda url: "open=" not in url)
    assert_crop_colours(copy, COLOURS[1:2])

    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    page.go_back()
    expect(page.locator("[name=max]")).to_have_value("")
    page.goto(f"{explorer_url}#view=7&class=absent&min=x&page=99&open=1e9")
    expect(page.locator("#count")).to_have_text("1 to 4 of 4")


def test_viewer_shows_both_methods_and_the_map_with_names_as_text(page, explorer_url):
    page.goto(f"{explorer_url}#view=0-1")
    expect(page.locator(".crop")).to_contain_text(f"{MARKUP}: missed")
    page.locator(".crop").click()
    panels = page.locator("#panels figure")
    expect(panels.locator("figcaption")).to_have_text(["a", MARKUP])
    expect(panels.locator("li[aria-current]")).to_contain_text(["hit, score 0.90", "missed"])
    expect(panels.first.locator("li b")).to_have_text(["cat", MARKUP])
    expect(panels.locator(".note")).to_contain_text(["Attention map for cat", "No map"])
    page.wait_for_load_state("networkidle")
    with_map, without_map = (read_centre_colour(svg) for svg in panels.locator("svg").all())
    assert with_map[0] > 180 and without_map == pytest.approx(BACKGROUND_COLOUR, abs=10)
    assert page.locator("svg text, img[src=x]").count() == 0 and page.evaluate("window.isInjected") is None
    assert page.evaluate("viewer.scrollWidth <= viewer.clientWidth")
    assert MARKUP in page.title() and MARKUP in page.locator("h1").inner_text()


@pytest.mark.slow
def test_page_filters_half_a_million_detections(page, tmp_path):
    rng = np.random.default_rng(0)
    truth = sample_truth(rng, images=5000, objects=37_000, classes=[f"class {index}" for index in range(80)])
    analysis = fsodbench.analyse_errors(truth, sample_detections(rng, truth, false_positives=450_000))
    page.goto(fsodbench.write_explorer(analysis, tmp_path).as_uri())
    page.set_default_timeout(5000)
    set_filters(page, outcome="background", min="0.5")
    row_count = len(analysis.objects.query("outcome == 'background' and score >= 0.5"))
    page.locator("#next").click()
    expect(page.locator("#count")).to_have_text(f"49 to 96 of {row_count:,}")
    expect(page.locator(".crop")).to_have_count(48)


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    """The truth's images are in another directory tree. Figures are left out, because they take seconds."""
    monkeypatch.setattr("fsodbench.reports.explorer.build._PLOTS", {})
    for name in ("elsewhere/far/photos", "labels/of/test"):
        (tmp_path / name).mkdir(parents=True)
    truth = replace(write_truth(tmp_path / "elsewhere/far/photos"), classes=("cat", "dog"))
    tables = {"labels/of/test/truth": truth.objects} | DETECTIONS
    return [write_coco_file(tmp_path / f"{name}.json", truth, rows) for name, rows in tables.items()]


def test_command_counts_errors_finds_images_and_keeps_edited_files(input_files, tmp_path, run_cli):
    output_directory = tmp_path / "errors"
    command = ["errors", *input_files, "-o", output_directory, "--threshold", 0.5, "--json"]
    result = json.loads(run_cli(*command, "--data", tmp_path / "elsewhere")[1])
    assert [
        (name, row["hit"], row["missed"], row["wrong_class"]) for name, row in result["counts"].items()
    ] == [
        ("a", 2, 1, 1),
        ("b", 2, 2, 0),
    ]
    assert len(list(output_directory.glob("assets/image-*.jpg"))) == 2

    assert "2 image files were not found" in json.loads(run_cli(*command)[1])["notes"][-1]
    assert not list(output_directory.glob("assets/image-*.jpg"))
    (output_directory / "objects.csv").write_text("edited")
    status, _, message = run_cli(*command)
    assert status == 2 and "would replace objects.csv" in message
    assert (output_directory / "objects.csv").read_text() == "edited"
    assert run_cli(*command, "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--seed", 1], "--seed is for a study"), (["--threshold", "nan"], "finite score")],
)
def test_invalid_options_are_reported(input_files, tmp_path, run_cli, options, message):
    status, _, actual = run_cli("errors", *input_files, "-o", tmp_path / "errors", *options)
    assert status == 2 and message in actual


@pytest.mark.parametrize("is_perfect", [False, True])
def test_explorer_is_written_without_detections_or_without_errors(tmp_path, is_perfect):
    truth = write_truth(tmp_path)
    objects = truth.objects[: len(truth.objects) * is_perfect]
    detections = Detections.of(objects.image, objects.label, objects.boxes, np.ones(len(objects)))
    fsodbench.write_explorer(fsodbench.analyse_errors(truth, detections), tmp_path / "errors")
    outcomes = fsodbench.load_results(tmp_path / "errors", "objects")["outcome"]
    assert outcomes.tolist() == ["hit" if is_perfect else "missed"] * 4
