// The page's state, which is the URL's fragment, and the controls that change it.
"use strict";

const PAGE_SIZE = 48;
const filters = document.forms.filters.elements;
const overlays = document.forms.overlays.elements;
const viewer = document.getElementById("viewer");

function listViewOptions() {
  const options = METHODS.map(({ index, name }) => [String(index), name]);
  if (METHODS.length === 1) return options;
  const [first, second] = METHODS.map(({ name }) => name);
  return [
    ...options,
    ["0-1", `${first} finds it, ${second} misses it`],
    ["1-0", `${second} finds it, ${first} misses it`],
    ["neither", "Both miss it"],
  ];
}

// Each menu's values and texts. The first is its default.
const toOptions = (values) => values.map((value) => [value, value]);
const MENUS = {
  view: listViewOptions(),
  class: [["", "all"], ...toOptions(DATA.classes)],
  size: [["", "all"], ...toOptions(DATA.sizes)],
  outcome: [["errors", "any error"], ["all", "all"], ...toOptions(DATA.outcomes)],
  kind: [["", "all"], ...toOptions(DATA.kinds)],
  order: toOptions(["highest score", "lowest score", "smallest", "image"]),
  map: [["selected", "class of the crop"], ["none", "none"], ...DATA.classes.map((name) => [`class:${name}`, name])],
};
const NUMBER_FIELDS = ["min", "max", "boxes", "page", "open"];

// A value that the page does not offer is replaced by the default.
function readState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const state = {};
  for (const [name, options] of Object.entries(MENUS)) {
    state[name] = (options.find(([value]) => value === parameters.get(name)) ?? options[0])[0];
  }
  for (const name of NUMBER_FIELDS) {
    const text = parameters.get(name)?.trim() ?? "";
    state[name] = Number.isFinite(Number(text)) ? text : "";
  }
  return state;
}

function updateState(changes) {
  const entries = Object.entries({ ...readState(), ...changes });
  location.hash = new URLSearchParams(entries.filter(([name, value]) => value !== (MENUS[name]?.[0][0] ?? "")));
}

let renderedCropsKey;

function renderCrops(state) {
  const cropsKey = JSON.stringify({ ...state, open: "", map: "", boxes: "" });
  if (cropsKey === renderedCropsKey) return; // Keeps the focus and the scroll position while the viewer is used.
  renderedCropsKey = cropsKey;
  const methods = listViewMethods(state.view);
  filters.outcome.disabled = filters.kind.disabled = methods.length > 1;
  filters.min.placeholder = methods.length > 1 ? "threshold" : "any";

  const rows = selectRows(state);
  const pageCount = Math.max(1, Math.ceil(rows.length / PAGE_SIZE));
  const page = Math.min(Math.max(Math.floor(parseNumber(state.page, 1)), 1), pageCount);
  const start = (page - 1) * PAGE_SIZE;
  const pageRows = [...rows.subarray(start, start + PAGE_SIZE)];
  const crops = document.getElementById("crops");
  crops.replaceChildren(...pageRows.map((row) => createCrop(methods, row)));
  const [first, last, total] = [start + 1, start + pageRows.length, rows.length].map((x) => x.toLocaleString("en"));
  document.getElementById("count").textContent = rows.length ? `${first} to ${last} of ${total}` : "No crops match these filters.";
  for (const [id, target] of [["previous", page - 1], ["next", page + 1]]) {
    const button = document.getElementById(id);
    button.disabled = target < 1 || target > pageCount;
    button.onclick = () => {
      updateState({ page: target });
      if (crops.getBoundingClientRect().top < 0) document.forms.filters.scrollIntoView();
    };
  }
}

function renderViewer(state) {
  const selected = { method: listViewMethods(state.view)[0], row: parseNumber(state.open, -1) };
  const imageIndex = selected.method.image[selected.row];
  if (imageIndex === undefined) {
    viewer.close();
    return;
  }
  const hasMaps = METHODS.some(({ maps }) => maps.size);
  overlays.map.parentElement.hidden = !hasMaps;
  let mapLabel = -1;
  if (hasMaps && state.map === "selected") mapLabel = selected.method.class[selected.row];
  else if (hasMaps && state.map !== "none") mapLabel = DATA.classes.indexOf(state.map.slice("class:".length));
  document.getElementById("image-name").textContent = DATA.images[imageIndex].name;
  const panels = METHODS.map((method) => createPanel(method, selected, parseNumber(state.boxes, method.threshold), mapLabel));
  document.getElementById("panels").replaceChildren(...panels);
  if (!viewer.open) viewer.showModal();
}

function renderPage() {
  const state = readState();
  for (const control of [...filters, ...overlays]) control.value = state[control.name];
  renderCrops(state);
  renderViewer(state);
}

for (const [name, options] of Object.entries(MENUS)) {
  (filters[name] ?? overlays[name]).append(...options.map(([value, text]) => new Option(text, value)));
}
document.forms.filters.onchange = ({ target }) => updateState({ [target.name]: target.value, page: "" });
document.forms.overlays.onchange = ({ target }) => updateState({ [target.name]: target.value });
document.onsubmit = (event) => event.preventDefault();
document.getElementById("crops").onclick = ({ target }) => {
  const crop = target.closest(".crop");
  if (crop) updateState({ open: crop.dataset.row });
};
document.getElementById("close").onclick = () => viewer.close();
viewer.onclose = () => {
  if (readState().open !== "" && !viewer.open) updateState({ open: "" });
};
addEventListener("hashchange", renderPage);
renderPage();
