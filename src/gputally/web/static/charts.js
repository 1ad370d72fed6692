// Plots each element with `data-chart`. A null is a gap, and is drawn as one.
"use strict";

// Plotly reads a few HTML tags in its texts.
const asText = (text) => String(text).replace(/[&<>]/g, (each) => `&#${each.charCodeAt(0)};`);

function colour(name, alpha = 1) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgba(${red},${green},${blue},${alpha})`;
}

const clock = (chart, seconds) => new Date(1000 * (seconds + chart.offset)).toISOString().slice(0, 19);

function lineTraces(chart) {
  return chart.lines.flatMap(({ name, role, values }) => {
    const step = (chart.until - chart.from) / values.length;
    const x = values.map((_, place) => clock(chart, chart.from + (place + 0.5) * step));
    const trace = { x, y: values, name: asText(name), hovertemplate: `%{y:,.4~r} ${asText(chart.unit)}` };
    if (role === "limit") {
      return [{ ...trace, mode: "lines", line: { color: colour("faint"), width: 1.3, dash: "dot", shape: chart.sloped ? "linear" : "hvh" } }];
    }
    const gap = (place) => (values[place] ?? null) === null;
    // Plotly's own fill would bridge the gaps, so each stretch gets an outline of its own.
    const outline = values.flatMap((value, place) => gap(place) ? [] : [
      ...(gap(place - 1) ? [[x[place], 0]] : []),
      [x[place], value],
      ...(gap(place + 1) ? [[x[place], 0], [null, null]] : []),
    ]);
    const area = {
      x: outline.map((point) => point[0]), y: outline.map((point) => point[1]), mode: "none",
      fill: "toself", fillcolor: colour("used", 0.13), hoverinfo: "skip", showlegend: false,
    };
    const size = values.map((_, place) => (gap(place - 1) && gap(place + 1) ? 5 : 0));
    const line = { color: colour("used"), width: 1.7 };
    return [area, { ...trace, mode: "lines+markers", line, marker: { size, opacity: 1, line: { width: 0 } } }];
  });
}

function barTraces(chart) {
  const patterns = { stranded: ".", unavailable: "/" };
  return chart.lines.map(({ name, role, values }) => ({
    type: "bar", x: chart.labels.map(asText), y: values, name: asText(name),
    hovertemplate: `%{y:,.2~f} ${asText(chart.unit)}`,
    marker: {
      color: colour(role), line: { width: 0 },
      pattern: { shape: patterns[role] || "", fillmode: "overlay", fgcolor: "#fff", size: 5, solidity: 0.2 },
    },
  }));
}

function kneeTraces(chart) {
  const tones = { use: "used", tail: "doubtful", limit: "faint" };
  return chart.lines.map(({ name, role, values }) => {
    const cost = role === "limit";
    return {
      x: chart.cards, y: values, name: asText(name), yaxis: cost ? "y2" : "y", mode: cost ? "lines" : "lines+markers",
      hovertemplate: cost ? "%{y:,.0f}" : `%{y:,.1f} ${chart.unit}`,
      line: { color: colour(tones[role]), width: 1.7, dash: cost ? "dot" : "solid" },
    };
  });
}

function kneeLayout(chart, { xaxis, yaxis, margin }) {
  const today = { x: chart.today, y: 1, yref: "paper" };
  return {
    dragmode: false, margin: { ...margin, l: 52, r: 44 },
    xaxis: { ...xaxis, nticks: 7, title: { text: "Cards", standoff: 2 } },
    yaxis: { ...yaxis, ticksuffix: ` ${chart.unit}` },
    yaxis2: { ...yaxis, overlaying: "y", side: "right", tickmode: "auto", showgrid: false },
    shapes: [{ type: "line", x0: today.x, x1: today.x, y0: 0, y1: 1, yref: "paper", line: { color: colour("faint"), width: 1 } }],
    annotations: [{ ...today, text: "today", yanchor: "bottom", showarrow: false }],
  };
}

// A line where each fault began, and a band along the top for as long as it lasted.
function markings(chart, marks) {
  const length = chart.until - chart.from;
  const within = (at) => Math.min(Math.max(at, chart.from), chart.until);
  const shapes = [], labels = new Map();
  // The fault that ended a run is seen only by the sample after it.
  for (const mark of marks.filter((each) => each.until >= chart.from && each.from <= chart.until + 600)) {
    const tone = colour(mark.grave === "critical" ? "bad" : "doubtful");
    const span = { yref: "paper", y1: 1, x0: clock(chart, within(mark.from)) };
    shapes.push({ ...span, type: "rect", x1: clock(chart, within(mark.until)), y0: 0.975, fillcolor: tone, line: { width: 0 } });
    if (mark.grave) shapes.push({ ...span, type: "line", x1: span.x0, y0: 0, line: { color: tone, width: 1.3 } });
    const third = Math.min(2, Math.floor((3 * (within(mark.from) - chart.from)) / length));
    const label = labels.get(third) || { x: span.x0, tone, texts: new Set() };
    labels.set(third, label).get(third).texts.add(mark.text);
  }
  const annotations = [...labels].map(([third, { x, tone, texts }]) => ({
    x, y: 1, yref: "paper", yanchor: "bottom", xanchor: ["left", "center", "right"][third], showarrow: false,
    text: asText([...texts][0]) + (texts.size > 1 ? ` +${texts.size - 1}` : ""),
    hovertext: [...texts].map(asText).join("<br>"), font: { color: tone, size: 11 },
  }));
  return { shapes, annotations };
}

function dateFormats(chart) {
  const format = chart.labels[0].length > 7 ? "%b %-d" : "%b %Y";
  return { tickformat: format, hoverformat: format, ...(chart.labels.length < 5 && { tickvals: chart.labels }) };
}

// Plotly's own add the year, and then overlap on a phone.
const TIME_FORMATS = {
  hoverformat: "%b %-d, %H:%M",
  tickformatstops: [
    { dtickrange: [null, 86_399_999], value: "%H:%M\n%b %-d" },
    { dtickrange: [86_400_000, null], value: "%b %-d" },
  ],
};

function draw(place) {
  const chart = JSON.parse(place.dataset.chart);
  const bars = chart.kind === "bars", knee = chart.kind === "knee";
  const marks = [place.dataset.marks, document.querySelector("[data-more-marks]")?.dataset.moreMarks]
    .flatMap((text) => JSON.parse(text || "[]"));
  const font = { family: getComputedStyle(place).fontFamily, size: 11, color: colour("faint") };
  const touch = matchMedia("(pointer: coarse)").matches; // A drag must scroll the page.
  const layout = {
    font, barmode: chart.overlay ? "overlay" : "stack", bargap: 0.25, hovermode: "x unified", dragmode: touch || bars ? false : "zoom",
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 44, r: 14, t: bars ? 8 : 20, b: bars ? 24 : 34 },
    showlegend: false,
    hoverlabel: { bgcolor: colour("paper"), bordercolor: colour("line"), font: { ...font, color: colour("ink") } },
    xaxis: {
      showgrid: false, linecolor: colour("line"), spikecolor: colour("faint"), spikethickness: 1, tickangle: 0,
      ...(knee ? {} : bars ? { type: "date", nticks: Math.min(chart.labels.length + 2, Math.floor(place.clientWidth / 70)), ...dateFormats(chart) }
        : { type: "date", nticks: 7, ...TIME_FORMATS, range: [clock(chart, chart.from), clock(chart, chart.until)] }),
    },
    yaxis: {
      gridcolor: colour("line"), zeroline: false, fixedrange: true, rangemode: "tozero", nticks: 5,
      ...(chart.overlay && { ticksuffix: ` ${chart.unit}`, automargin: true }),
      ...(chart.unit === "%" ? { range: [0, 104] } : {}),
    },
  };
  Object.assign(layout, knee ? kneeLayout(chart, layout) : bars ? {} : markings(chart, marks));
  const traces = knee ? kneeTraces : bars ? barTraces : lineTraces;
  Plotly.react(place, traces(chart), layout, { displayModeBar: false, responsive: true });
}

const drawAll = () => document.querySelectorAll("[data-chart]").forEach(draw);
drawAll();
document.addEventListener("redraw", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
