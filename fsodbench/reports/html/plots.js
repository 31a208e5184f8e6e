// Draws one view of a plot from live_plots.py as SVG. Names are inserted as text nodes, never as markup.
const CHARACTER_PX = 6.7;
const ROW_PX = 19;
const MIN_TICK_LABEL_PX = 24;
const MIN_PANEL_PX = 112;
const MAX_PANEL_PX = 230;

function addElement(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  parent?.append(element);
  return element;
}

function addText(svg, x, y, text, anchor = "start", attributes = {}) {
  return addElement(svg, "text", {x, y, "text-anchor": anchor, ...attributes}, text);
}

function addLine(svg, [x1, y1], [x2, y2], stroke, width = 1) {
  addElement(svg, "line", {x1, y1, x2, y2, stroke, "stroke-width": width});
}

// Returns the y coordinate below the last line.
function addParagraph(svg, top, width, text, size, attributes) {
  const lineLength = Math.floor(width / (size * ("font-weight" in attributes ? 0.68 : 0.57)));
  for (const line of text.match(new RegExp(`\\S.{0,${lineLength - 1}}(?=\\s|$)|\\S{${lineLength}}`, "gu")))
    addText(svg, 0, (top += size * 1.35), line, "start", {"font-size": size, ...attributes});
  return top;
}

function formatPoints(value) {
  return String(value).replace("-", "−");
}

function createScale(ticks, start, end) {
  return (value) => start + ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (end - start);
}

function addMarker(svg, {colour, outline}, [x, y], isHollow) {
  const style = {fill: isHollow ? "#fff" : colour, stroke: colour, "stroke-width": 1.2};
  return addElement(svg, "polygon", {points: outline, transform: `translate(${x} ${y})`, ...style});
}

// `locate` maps a value to its coordinates.
function addPoint(svg, series, [, mean, low, high, isHollow], locate) {
  if (low !== null) addLine(svg, locate(low), locate(high), series.colour, 2);
  const interval = low === null ? "" : ` [${formatPoints(low)}, ${formatPoints(high)}]`;
  const marker = addMarker(svg, series, locate(mean), isHollow);
  addElement(marker, "title", {}, `${series.name}: ${formatPoints(mean)}${interval}`);
}

// A row per series, sorted by the first panel, and panels with a common axis. Returns the bottom.
function drawRows(svg, plot, view, top, width) {
  const sortedPoints = view.panels.flatMap(([, points]) => points.toSorted((a, b) => b[1] - a[1]));
  const order = [...new Set(sortedPoints.map(([series]) => series))];
  const nameLength = Math.max(...order.map((series) => plot.series[series].name.length));
  const labelWidth = Math.min(nameLength * CHARACTER_PX + 14, width / 2);
  const maxColumnCount = Math.max(1, Math.floor((width - labelWidth) / MIN_PANEL_PX));
  const columnCount = Math.ceil(view.panels.length / Math.ceil(view.panels.length / maxColumnCount));
  const panelWidth = Math.min((width - labelWidth) / columnCount, MAX_PANEL_PX);
  const panelHeight = order.length * ROW_PX + 48;
  view.panels.forEach(([title, points], index) => {
    const left = labelWidth + (index % columnCount) * panelWidth;
    const rowsTop = top + Math.floor(index / columnCount) * panelHeight + 26;
    const bottom = rowsTop + order.length * ROW_PX;
    const getX = createScale(view.ticks, left + 10, left + panelWidth - 14);
    const getY = (series) => rowsTop + (order.indexOf(series) + 0.5) * ROW_PX;
    addText(svg, left + panelWidth / 2 - 2, rowsTop - 6, title, "middle", {"font-size": 11});
    order.forEach((series, row) => {
      const band = {x: left, y: rowsTop + row * ROW_PX, width: panelWidth - 5, height: ROW_PX};
      if (row % 2 === 0) addElement(svg, "rect", {...band, fill: "#f1f3f6"});
      if (index % columnCount) return;
      const {name} = plot.series[series];
      const isTooWide = name.length * CHARACTER_PX + 14 > labelWidth;
      const fit = isTooWide ? {textLength: labelWidth - 6, lengthAdjust: "spacingAndGlyphs"} : {};
      addText(svg, left - 5, getY(series) + 4, name, "end", fit);
    });
    const step = view.ticks[1] - view.ticks[0];
    for (const tick of view.ticks) {
      addLine(svg, [getX(tick), rowsTop], [getX(tick), bottom], tick ? "#d5dae0" : "#5c6570");
      if (getX(step) - getX(0) < MIN_TICK_LABEL_PX && tick % (2 * step)) continue;
      addText(svg, getX(tick), bottom + 13, formatPoints(tick), "middle", {"font-size": 10});
    }
    for (const point of points)
      addPoint(svg, plot.series[point[0]], point, (value) => [getX(value), getY(point[0])]);
  });
  return top + Math.ceil(view.panels.length / columnCount) * panelHeight;
}

// Values against `plot.xAxis`, under a legend. Categories are connected by lines. Returns the bottom.
function drawAgainstX(svg, plot, view, top, width) {
  const [[, points]] = view.panels;
  const pointsBySeries = [...Map.groupBy(points, ([series]) => series)];
  let left = Infinity;
  for (const [series] of pointsBySeries) {
    const {name} = plot.series[series];
    const entryWidth = name.length * CHARACTER_PX + 28;
    if (left + entryWidth > width) [left, top] = [0, top + ROW_PX];
    addMarker(svg, plot.series[series], [left + 6, top - 4], false);
    addText(svg, left + 16, top, name);
    left += entryWidth;
  }
  const {label, categories, ticks} = plot.xAxis;
  const bottom = top + 240;
  const getX = createScale(ticks ?? [-0.5, categories.length - 0.5], 34, width - 14);
  const getY = createScale(view.ticks, bottom, top + 16);
  for (const tick of view.ticks) {
    addLine(svg, [34, getY(tick)], [width - 14, getY(tick)], tick ? "#d5dae0" : "#5c6570");
    addText(svg, 28, getY(tick) + 4, tick, "end");
  }
  for (const [index, text] of (ticks ?? categories).entries())
    addText(svg, getX(ticks ? text : index), bottom + 16, text, "middle");
  addText(svg, width / 2, bottom + 34, label, "middle");
  // The offsets of all series together stay within half the distance between two categories.
  const spacing = categories ? Math.min(6, (getX(0.5) - getX(0)) / pointsBySeries.length) : 0;
  pointsBySeries.forEach(([series, line], index) => {
    const offset = spacing * (index - (pointsBySeries.length - 1) / 2);
    const locate = (point, value) => [getX(point[5]) + offset, getY(value)];
    const vertices = line.map((point) => locate(point, point[1])).join(" ");
    addElement(svg, "polyline", {points: vertices, fill: "none", stroke: plot.series[series].colour});
    for (const point of line) addPoint(svg, plot.series[series], point, (value) => locate(point, value));
  });
  return bottom + 42;
}

function drawPlot(plot, view, availableWidth) {
  const width = Math.max(260, plot.xAxis ? Math.min(availableWidth, 620) : availableWidth);
  const font = {"font-family": "system-ui,sans-serif", "font-size": 12, fill: "#1c2026"};
  const svg = addElement(null, "svg", {width, role: "img", "aria-label": view.title, ...font});
  addElement(svg, "rect", {width: "100%", height: "100%", fill: "#fff"});
  const top = addParagraph(svg, 0, width, view.title, 14, {"font-weight": 700}) + 4;
  const bottom = (plot.xAxis ? drawAgainstX : drawRows)(svg, plot, view, top, width);
  svg.setAttribute("height", addParagraph(svg, bottom, Math.min(width, 830), plot.note, 12, {fill: "#5c6570"}) + 6);
  return svg;
}
