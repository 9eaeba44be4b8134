// Keeps a page up to date, and draws its curves. The server renders and escapes all text.
"use strict";

const POLL_MS = 1000;
const PENDING_MS = 200;
const main = document.querySelector("main");
// What the server last sent for each live element, so that one which has not changed keeps its scroll position.
const rendered = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));

async function refresh() {
  const version = main.dataset.version;
  const response = await fetch(location.href, { headers: version ? { "If-None-Match": version } : {} });
  if (response.status === 304) return;
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  main.dataset.version = page.querySelector("main").dataset.version;
  for (const part of page.querySelectorAll("[data-live]")) {
    const shown = document.getElementById(part.id);
    if (rendered.get(part.id) === part.innerHTML) continue;
    rendered.set(part.id, part.innerHTML);
    const choice = shown.value;
    shown.replaceChildren(...part.childNodes);
    if (choice) shown.value = choice;
    if (part.id === "curves") drawCharts();
  }
}

async function poll() {
  const isWhole = await (document.hidden ? Promise.resolve() : refresh()).then(() => true, () => false);
  document.getElementById("offline").hidden = isWhole;
  setTimeout(poll, isWhole && !main.dataset.version ? PENDING_MS : POLL_MS);
}

const plots = new Map();

function plotFor(chart) {
  if (!plots.has(chart.key)) {
    const [box, title, plot] = ["div", "h3", "div"].map((tag) => document.createElement(tag));
    [title.textContent, title.title, plot.className] = [chart.title, chart.key, "plot"];
    box.append(title, plot);
    plots.set(chart.key, plot);
  }
  return plots.get(chart.key);
}

function trace(run, line) {
  const link = document.querySelectorAll("nav .run")[run];
  return {
    x: line.map((point) => point[0]),
    y: line.map((point) => point[1]),
    name: link.innerHTML, // plotly reads some tags in a name, so it gets the escaped form
    mode: line.length < 12 ? "lines+markers" : "lines",
    line: { color: getComputedStyle(link).getPropertyValue("--arm"), width: 1.6 },
    hovertemplate: "%{y:.4~g}",
  };
}

async function drawCharts() {
  const charts = JSON.parse(document.getElementById("curves").textContent);
  document.getElementById("charts").append(...charts.map((chart) => plotFor(chart).parentElement));
  for (const chart of charts) {
    const traces = Object.entries(chart.lines).map(([run, line]) => trace(run, line));
    const axis = { gridcolor: "#e6e9ed", zerolinecolor: "#c4c9cf", exponentformat: "SI", rangemode: "tozero" };
    const layout = {
      margin: { l: 44, r: 8, t: 6, b: 24 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#59636e" },
      xaxis: { ...axis },
      yaxis: { ...axis },
      showlegend: false,
      hovermode: "x unified",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
      uirevision: "kept", // a zoom outlasts new data
    };
    await Plotly.react(plotFor(chart), traces, layout, { displayModeBar: false, responsive: true });
    await new Promise((resume) => setTimeout(resume)); // so that each chart shows as soon as it is drawn
  }
}

// A filter's URL holds only the fields that are filled in.
document.querySelector("form")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

addEventListener("DOMContentLoaded", () => {
  if (document.getElementById("curves")) drawCharts();
  if ("version" in main.dataset) setTimeout(poll, main.dataset.version ? POLL_MS : PENDING_MS);
});
