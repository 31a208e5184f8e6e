// The rows of objects.csv as typed arrays, and their selection by the page's filters.
"use strict";

const ARRAY_TYPES = { int8: Int8Array, int32: Int32Array, float32: Float32Array, float64: Float64Array };
const HIT = DATA.outcomes.indexOf("hit");
const IGNORED = DATA.outcomes.indexOf("ignored");

function decodeColumn([type, base64]) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new ARRAY_TYPES[type](bytes.buffer);
}

const METHODS = DATA.methods.map(({ columns, maps, ...method }, index) => ({
  ...method,
  index,
  maps: new Set(maps),
  ...Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, decodeColumn(column)])),
}));

function isObject(row) {
  return row < DATA.objectCount;
}

function getBox(column, row) {
  return column.subarray(4 * row, 4 * row + 4);
}

// The box of a row's detection; NaN for an object that has none.
function getDetectionBox(method, row) {
  return getBox(isObject(row) ? method.detectionBox : method.box, row);
}

// A view is "0" or "1" for one method, "0-1" for the objects that the first finds and the second does not,
// "1-0" for the reverse, or "neither".
function listViewMethods(view) {
  return view === "neither" ? METHODS : view.split("-").map((index) => METHODS[index]);
}

function parseNumber(text, fallback) {
  return text === "" ? fallback : Number(text);
}

function createRowPredicate(state) {
  const methods = listViewMethods(state.view);
  const [method] = methods;
  const label = state.class === "" ? -1 : DATA.classes.indexOf(state.class);
  const size = DATA.sizes.indexOf(state.size);
  const outcome = DATA.outcomes.indexOf(state.outcome);
  const kind = DATA.kinds.indexOf(state.kind);
  const maxScore = parseNumber(state.max, Infinity);
  const hasClassAndSize = (row) =>
    (label < 0 || method.class[row] === label) && (size < 0 || method.size[row] === size);
  const hasOutcome = (code) => (state.outcome === "errors" ? code !== HIT && code !== IGNORED : outcome < 0 || code === outcome);

  if (methods.length === 1) {
    const minScore = parseNumber(state.min, -Infinity);
    return (row) =>
      hasClassAndSize(row) &&
      hasOutcome(method.outcome[row]) &&
      (kind < 0 || isObject(row) === (kind === 0)) &&
      !(method.score[row] < minScore || method.score[row] > maxScore); // NaN passes.
  }
  const isFound = ({ outcome, score, threshold }, row) =>
    outcome[row] === HIT && score[row] >= parseNumber(state.min, threshold) && score[row] <= maxScore;
  return (row) =>
    isObject(row) &&
    hasClassAndSize(row) &&
    method.outcome[row] !== IGNORED &&
    isFound(method, row) === (state.view !== "neither") &&
    !isFound(methods[1], row);
}

const sortedRowsCache = new Map();

// All of a method's rows in the given order. Rows without a score come last in both orders by score.
function getSortedRows(method, order) {
  const cacheKey = `${method.index} ${order}`;
  if (!sortedRowsCache.has(cacheKey)) {
    const computeArea = (row) => {
      const [x1, y1, x2, y2] = getBox(method.box, row);
      return (x2 - x1) * (y2 - y1);
    };
    const computeKey = {
      "highest score": (row) => -method.score[row],
      "lowest score": (row) => method.score[row],
      smallest: computeArea,
      image: (row) => method.image[row],
    }[order];
    const keys = method.score.map((_, row) => computeKey(row)).map((key) => (Number.isNaN(key) ? Number.MAX_VALUE : key));
    const rows = Array.from(keys.keys()).sort((first, second) => keys[first] - keys[second]);
    sortedRowsCache.set(cacheKey, Int32Array.from(rows));
  }
  return sortedRowsCache.get(cacheKey);
}

function selectRows(state) {
  return getSortedRows(listViewMethods(state.view)[0], state.order).filter(createRowPredicate(state));
}

function listImageRows(method, image) {
  return [...getSortedRows(method, "highest score").filter((row) => method.image[row] === image)];
}
