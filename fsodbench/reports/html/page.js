// Applies the menus to the page, keeps them in the URL, and saves the downloads of the current selection.
const config = JSON.parse(document.getElementById("config").textContent);
const menus = Object.fromEntries([...document.querySelectorAll("select")].map((menu) => [menu.name, menu]));

function getSelection() {
  return Object.fromEntries(Object.values(menus).map((menu) => [menu.name, menu.value]));
}

function matchesSelection(filters, selection) {
  return Object.entries(filters).every(([key, value]) => !(key in selection) || selection[key] === value);
}

function setMenusFromUrl() {
  const parameters = new URLSearchParams(location.search);
  const study = config.studies[parameters.get("study")];
  const defaults = study?.defaults ?? config.defaults;
  for (const [key, menu] of Object.entries(menus)) {
    menu.value = parameters.get(key);
    if (menu.selectedIndex < 0) menu.value = defaults[key];
  }
}

// On an overview, each menu offers only the values that the selected study has.
function restrictMenus(study) {
  for (const [key, values] of Object.entries(study.options)) {
    const menu = menus[key];
    if (!values.includes(menu.value)) menu.value = study.defaults[key];
    for (const option of menu.options) option.hidden = option.disabled = !values.includes(option.value);
    menu.parentElement.hidden = values.length < 2;
  }
}

function updatePage() {
  const study = config.studies[menus.study?.value];
  if (study) restrictMenus(study);
  const selection = {...getSelection(), ...study?.filters};
  for (const element of document.querySelectorAll("[data-filters]"))
    element.hidden = !matchesSelection(JSON.parse(element.dataset.filters), selection);
  for (const label of document.querySelectorAll(".choice")) {
    const description = label.closest(".table").querySelector("tbody:not([hidden])")?.dataset.description;
    label.textContent = description ? `(${description})` : "";
  }
  for (const figure of document.querySelectorAll(".plot")) {
    const plot = config.plots[figure.dataset.plot];
    const isSelected = matchesSelection(plot.filters, selection);
    const view = isSelected && plot.views.find(({filters}) => matchesSelection(filters, selection));
    figure.hidden = !view;
    figure.firstElementChild.replaceChildren(...(view ? [drawPlot(plot, view, figure.clientWidth)] : []));
  }
}

function saveFile(name, content) {
  const url = URL.createObjectURL(new Blob([content]));
  Object.assign(document.createElement("a"), {href: url, download: name}).click();
}

async function readDownloads() {
  const bytes = Uint8Array.from(atob(config.downloads), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

document.addEventListener("click", async ({target}) => {
  const format = target.dataset.format;
  if (format === "svg") {
    const figure = target.closest(".plot");
    const markup = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    saveFile(`${config.plots[figure.dataset.plot].name}.svg`, markup);
  } else if (format) {
    const index = target.closest(".table").querySelector("tbody:not([hidden])").dataset.download;
    const download = (await readDownloads())[index];
    saveFile(`${download.name}.${format}`, download[format]);
  }
});

document.addEventListener("change", () => {
  updatePage();
  history.pushState(null, "", `?${new URLSearchParams(getSelection())}`);
});

function restoreSelection() {
  setMenusFromUrl();
  updatePage();
}
addEventListener("popstate", restoreSelection);
addEventListener("resize", updatePage);
restoreSelection();
