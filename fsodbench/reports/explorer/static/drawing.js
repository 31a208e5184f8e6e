// Crops and whole images as SVG in image coordinates. Captions are outside the image, so they cover nothing.
"use strict";

const CROP_SIDE_RATIO = 2; // Of a crop's side to the longer side of its boxes.
const MIN_CROP_SIDE_PX = 32;
const MAP_NAMES = { attention: "Attention map", class_score: "Class score map (the method has no attention)" };

// Strings in `children` become text nodes, so no name is ever parsed as markup.
function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "image", "rect", "title"].includes(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createRectangle([x1, y1, x2, y2], attributes) {
  return createElement("rect", { x: x1, y: y1, width: Math.abs(x2 - x1), height: Math.abs(y2 - y1), ...attributes });
}

function createImageLayer(imageIndex, href, attributes = {}) {
  const { width, height } = DATA.images[imageIndex];
  return createElement("image", { href, width, height, preserveAspectRatio: "none", ...attributes });
}

function createCanvas(imageIndex, viewBox) {
  const canvas = createElement("svg", { viewBox: viewBox.join(" ") });
  if (DATA.images[imageIndex].hasFile) canvas.append(createImageLayer(imageIndex, `assets/image-${imageIndex}.jpg`));
  return canvas;
}

function drawTrueBox(canvas, objectRow) {
  const box = getBox(METHODS[0].box, objectRow);
  canvas.append(createRectangle(box, { class: "shadow" }), createRectangle(box, { class: "truth" }));
}

// An object without a detection gets a wide outline of the outcome's colour, under its true box.
function drawOutcomeBox(canvas, method, row) {
  const isUndetected = Number.isNaN(method.score[row]);
  const box = isUndetected ? getBox(method.box, row) : getDetectionBox(method, row);
  canvas.append(createRectangle(box, { class: isUndetected ? "undetected" : "", stroke: DATA.colours[method.outcome[row]] }));
}

function describeOutcome(method, row) {
  const otherClass = DATA.classes[method.confusedWith[row]];
  const parts = [DATA.outcomes[method.outcome[row]]];
  if (otherClass !== undefined) parts[0] += isObject(row) ? ` (predicted ${otherClass})` : ` (true ${otherClass})`;
  if (!Number.isNaN(method.score[row])) parts.push(`score ${method.score[row].toFixed(2)}`);
  if (!Number.isNaN(method.iou[row])) parts.push(`IoU ${method.iou[row].toFixed(2)}`);
  return parts.join(", ");
}

function describeKind(method, row) {
  return `${DATA.sizes[method.size[row]]} ${isObject(row) ? "object" : "false positive"}`;
}

// With two `methods`, `row` is an object's, which has that index in both.
function createCrop(methods, row) {
  const [method] = methods;
  const [x1, y1, x2, y2] = getBox(method.box, row);
  const { width, height, name } = DATA.images[method.image[row]];
  const boxSide = Math.max(x2 - x1, y2 - y1);
  const side = Math.max(MIN_CROP_SIDE_PX, boxSide, Math.min(CROP_SIDE_RATIO * boxSide, Math.max(width, height)));
  const canvas = createCanvas(method.image[row], [(x1 + x2 - side) / 2, (y1 + y2 - side) / 2, side, side]);
  for (const each of methods) drawOutcomeBox(canvas, each, row);
  if (method.object[row] >= 0) drawTrueBox(canvas, method.object[row]);
  const formatPrefix = (each) => (methods.length > 1 ? `${each.name}: ` : "");
  return createElement(
    "button",
    { class: "crop", "data-row": row, title: name },
    canvas,
    createElement("b", {}, DATA.classes[method.class[row]]),
    createElement("span", {}, describeKind(method, row)),
    ...methods.map((each) => createElement("span", {}, formatPrefix(each) + describeOutcome(each, row))),
  );
}

function frameSelection(frame, [x1, y1, x2, y2], image) {
  const margin = Math.max(image.width, image.height) / 80;
  const framed = createRectangle([x1 - margin, y1 - margin, x2 + margin, y2 + margin], { class: "selection" });
  for (const { name, value } of framed.attributes) frame.setAttribute(name, value);
}

// One method's boxes on the image of `selected`, a method and a row. `mapLabel` is -1 for no map.
function createPanel(method, selected, minScore, mapLabel) {
  const imageIndex = selected.method.image[selected.row];
  const image = DATA.images[imageIndex];
  const canvas = createCanvas(imageIndex, [0, 0, image.width, image.height]);
  const mapKey = `${imageIndex}-${mapLabel}`;
  let mapNote = "";
  if (method.maps.has(mapKey)) {
    canvas.append(createImageLayer(imageIndex, `assets/map-${method.index}-${mapKey}.png`, { class: "map" }));
    mapNote = `${MAP_NAMES[method.mapKind]} for ${DATA.classes[mapLabel]}, scaled to its maximum.`;
  } else if (mapLabel >= 0) {
    mapNote = "No map of this class was computed for this image.";
  }

  const frame = createElement("rect");
  const resetFrame = () => frameSelection(frame, getBox(selected.method.box, selected.row), image);
  const list = createElement("ol");
  for (const row of listImageRows(method, imageIndex)) {
    const isSelected = row === selected.row && (isObject(row) || method === selected.method);
    const isAboveThreshold = isSelected || !(method.score[row] < minScore);
    if (!isAboveThreshold && !isObject(row)) continue;
    if (isAboveThreshold) drawOutcomeBox(canvas, method, row);
    if (isObject(row)) drawTrueBox(canvas, row);
    const item = createElement(
      "li",
      { tabindex: 0, style: `border-color:${DATA.colours[method.outcome[row]]}` },
      createElement("b", {}, DATA.classes[method.class[row]]),
      `, ${describeKind(method, row)}: ${describeOutcome(method, row)}`,
    );
    item.onmouseenter = item.onfocus = () => frameSelection(frame, getBox(method.box, row), image);
    item.onmouseleave = item.onblur = resetFrame;
    if (isSelected) item.setAttribute("aria-current", "true");
    list[isSelected ? "prepend" : "append"](item);
  }
  resetFrame();
  canvas.append(frame);
  const caption = createElement("figcaption", {}, method.name);
  return createElement("figure", {}, caption, canvas, createElement("p", { class: "note" }, mapNote), list);
}
