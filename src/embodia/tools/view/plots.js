// This module draws an episode's plots with Plotly, and the findings, the trim and the cursor over them.

import {element, make} from "./dom.js";

const MARGIN = {l: 46, r: 8, t: 4, b: 34};  // pixels, which the overlay must match
const LINES = {state: {color: "#1f66b0", width: 2.5}, action: {color: "#c8500a", width: 1.3}};

let plotly;
let readouts = [];  // each has an element, and shows a line's value at the cursor

// The library is large, so it is loaded with the first episode and not with the table.
function loadPlotly() {
  plotly ??= new Promise(resolve => {
    document.head.append(Object.assign(make("script"), {src: "/plotly.js", onload: () => resolve(window.Plotly)}));
  });
  return plotly;
}

// A plot is drawn when it scrolls into view, as a humanoid has a hundred of them.
const whenSeen = new IntersectionObserver(entries => {
  for (const {target} of entries.filter(entry => entry.isIntersecting)) {
    whenSeen.unobserve(target);
    loadPlotly().then(Plotly => target.isConnected && Plotly.newPlot(target, target.figure));
  }
}, {rootMargin: "200px"});

// Replace the plots with those of `episode`. `seek` is called with the frame that the user points at.
export function drawPlots(episode, seek) {
  whenSeen.disconnect();
  for (const old of element("plots").querySelectorAll(".js-plotly-plot")) window.Plotly.purge(old);
  readouts = [];
  element("plots").replaceChildren(...episode.plots.map(plot => figureOf(plot, episode, seek)));
}

function figureOf(plot, episode, seek) {
  const caption = make("figcaption", "", make("b", "", plot.unit ? `${plot.name} (${plot.unit})` : plot.name));
  const data = Object.entries(plot.lines).map(([name, values]) => {
    readouts.push({name, values, stride: episode.stride, element: caption.appendChild(make("span", name))});
    return {y: values, x0: 0, dx: episode.stride / episode.fps, mode: "lines", line: LINES[name]};
  });
  const canvas = make("div");
  canvas.style.height = "100%";
  const axis = {zeroline: false, gridcolor: "#e8ebef", showline: true, linecolor: "#b6bec9", automargin: false};
  const layout = {
    margin: {...MARGIN, autoexpand: false},
    showlegend: false,
    font: {size: 11, color: "#566270"},
    xaxis: {...axis, range: [0, lastFrame(episode) / episode.fps], title: {text: "seconds", standoff: 2}},
    yaxis: {...axis, nticks: 5},
  };
  canvas.figure = {data, layout, config: {staticPlot: true, responsive: true}};
  whenSeen.observe(canvas);

  const overlay = make("div", "overlay");
  overlay.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
  const area = make("div", "plot", canvas, overlay);
  const seekToPointer = event => {
    const {left, width} = overlay.getBoundingClientRect();
    seek(Math.round((event.clientX - left) / width * lastFrame(episode)));
  };
  area.onclick = seekToPointer;
  area.onmousemove = event => event.buttons === 1 && seekToPointer(event);
  return make("figure", "", caption, area);
}

const lastFrame = episode => Math.max(episode.length - 1, 1);
const percent = (frame, episode) => `${100 * Math.min(frame / lastFrame(episode), 1)}%`;

// Mark the findings, the corrections and the frames that are cut off, on the timeline and on every plot.
export function drawOverlays(episode) {
  const [start, end] = episode.trim;
  const bands = episode.marks.filter(mark => mark.frames).map(({frames}) => ["mark", frames[0], frames[1] - 1]);
  bands.push(...(episode.corrections ?? []).map(([first, stop]) => ["correction", first, stop - 1]));
  bands.push(["cut", 0, start], ["cut", end - 1, episode.length - 1]);
  for (const overlay of document.querySelectorAll(".overlay")) {
    overlay.replaceChildren(...bands.map(([kind, first, last]) => {
      const band = make("div", kind);
      band.style.left = percent(first, episode);
      band.style.width = percent(last - first, episode);
      return band;
    }), make("div", "cursor"));
  }
}

export function moveCursor(frame, episode) {
  element("opened").style.setProperty("--cursor", percent(frame, episode));
  for (const readout of readouts) {
    const value = readout.values[Math.floor(frame / readout.stride)];
    readout.element.textContent = `${readout.name} ${Number(value.toPrecision(3))}`;
  }
}
