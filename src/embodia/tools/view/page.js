// This module runs the page of `embodia view`: the table, the open episode, and the edits.

import {Clicks} from "./clicks.js";
import {count, element, make, say} from "./dom.js";
import {Player} from "./player.js";
import {drawOverlays, drawPlots, moveCursor} from "./plots.js";
import {Subtasks} from "./subtasks.js";

const GONE = "`embodia view` is not answering. Every edit so far is saved. Start it again to go on.";
const OUTCOME_CLASSES = {success: "solved", failure: "failed", unknown: "note"};

const filters = [...element("filters").children];
const order = {sort: "episode", descending: false, page: 0};
let table = {rows: []};
let episode = null;  // the one that is open
let place = -1;  // the row in which the open episode was last listed
const player = new Player(drawFrame);
const subtasks = new Subtasks(player, (frame, text) => inTurn(() => edit({change: {subtasks: {[frame]: text}}}, "Changed the subtasks of")));
const clicks = new Clicks(player, changeClicks);

// Requests are made one after another, so that a quick second key acts on the result of the first.
let queue = Promise.resolve();
function inTurn(work) {
  queue = queue.then(work).catch(error => say(error instanceof TypeError ? GONE : error.message, true));
}

async function get(address) {
  const reply = await fetch(address);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// The table

function query() {
  const chosen = filters.filter(filter => filter.value).map(({name, value}) => [name, value]);
  const values = {...Object.fromEntries(chosen), ...order};
  if ("task" in values) values.task = JSON.parse(values.task);  // a task may be the empty text
  return values;
}

async function loadTable() {
  table = await get(`/episodes?${new URLSearchParams(query())}`);
  order.page = table.page;
  const dropped = table.dropped ? `, ${table.dropped.toLocaleString("en")} dropped` : "";
  element("totals").textContent = `${count(table.kept, "episode")}, ${duration(table.seconds)}${dropped}`;
  const last = table.first + table.rows.length;
  element("range").textContent = table.matching ? `${table.first + 1} to ${last} of ${table.matching.toLocaleString("en")}` : "No episode matches.";
  element("unchecked").hidden = table.is_checked;
  element("previous-page").disabled = !table.first;
  element("next-page").disabled = last >= table.matching;
  element("undo").disabled = !table.can_undo;
  element("scope").options[1].textContent = `Edit all ${table.matching.toLocaleString("en")} listed`;
  offer("task", [["All tasks", ""]], table.tasks.map(([task, n]) => [`${task || "No task"} (${n})`, JSON.stringify(task)]));
  offer("finding", [["Flagged or not", ""], ["Any finding", "any"]], table.findings.map(([name, n]) => [`${name} (${n})`, name]));
  for (const heading of document.querySelectorAll("[data-sort]")) {
    const direction = order.descending ? "descending" : "ascending";
    heading.ariaSort = heading.dataset.sort === order.sort ? direction : "none";
  }
  drawRows();
}

function duration(seconds) {
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} minutes` : `${(seconds / 3600).toFixed(1)} hours`;
}

// Fill a filter with options. The chosen one stays, even if an edit has left no episode with it.
function offer(name, fixed, found) {
  const select = filters.find(filter => filter.name === name);
  const chosen = select.value;
  const options = [...fixed, ...found].map(([text, value]) => new Option(text, value));
  if (!options.some(option => option.value === chosen)) options.push(select.selectedOptions[0]);
  select.replaceChildren(...options);
  select.value = chosen;
}

function tags(row) {
  const edits = {"dropped": row.dropped, "trimmed": row.trimmed, "held out": row.held_out};
  return [
    ...row.findings.map(name => make("span", "tag finding", name)),
    ...Object.keys(edits).filter(name => edits[name]).map(name => make("span", "tag", name)),
  ];
}

function drawRows() {
  element("rows").replaceChildren(...table.rows.map((row, index) => {
    const line = make("tr", row.dropped ? "dropped" : "",
      make("td", "number", row.episode),
      Object.assign(make("td", "task", row.task), {title: row.task}),
      make("td", "number", `${row.seconds.toFixed(1)} s`),
      make("td", `outcome ${OUTCOME_CLASSES[row.outcome]}`, row.outcome),
      make("td", "", ...tags(row)));
    line.ariaSelected = row.episode === episode?.row.episode;
    if (row.episode === episode?.row.episode) place = index;
    line.onclick = () => inTurn(() => open(row.episode));
    return line;
  }));
}

function reorder(changes) {
  inTurn(() => {
    Object.assign(order, changes());
    place = -1;
    return loadTable();
  });
}

// Open the next or the previous listed episode. An edit may have taken the open one off the list.
async function step(direction) {
  const isListed = table.rows[place]?.episode === episode?.row.episode;
  let index = isListed || direction < 0 ? place + direction : Math.max(place, 0);
  if (!(index in table.rows)) {
    if (element(direction > 0 ? "next-page" : "previous-page").disabled) return;
    order.page += direction;
    await loadTable();
    index = direction > 0 ? 0 : table.rows.length - 1;
  }
  await open(table.rows[index].episode);
  element("rows").children[index].scrollIntoView({block: "nearest"});
}

// The open episode

async function open(number) {
  episode = await get(`/episodes/${number}`);
  history.replaceState(null, "", `#${number}`);
  document.querySelector("main").classList.add("watching");
  element("welcome").hidden = true;
  element("opened").hidden = false;
  element("scope").value = "one";
  element("task-form").reset();
  element("seek").max = episode.length - 1;
  element("source").textContent = episode.source ? `From ${episode.source}` : "";
  element("findings").replaceChildren(...episode.marks.map(mark => make("li", "", make("span", "tag finding", mark.name), ` ${mark.detail}`)));
  if (episode.corrections) element("findings").append(whoDrove(episode.corrections));
  drawPlots(episode, frame => player.pauseAt(frame));
  player.open(episode);
  clicks.open(episode);
  if (!clicks.isMarking) player.toggle();
  drawEdits();
  drawRows();
  scrollTo(0, 0);
}

function whoDrove(corrections) {
  if (!corrections.length) return make("li", "note", "A policy drove, and nobody took over.");
  const frames = corrections.map(([start, end]) => `${start}:${end}`).join(", ");
  return make("li", "", make("span", "tag correction", "correction"), ` A person drove frames ${frames}.`);
}

function drawEdits() {
  const {row, trim} = episode;
  const kept = row.trimmed ? [make("span", "note", `Frames ${trim[0]}:${trim[1]} of ${episode.length} are kept.`)] : [];
  element("title").textContent = `Episode ${row.episode}`;
  element("tags").replaceChildren(...tags(row), ...kept);
  const isBeingTyped = element("task").value !== element("task").defaultValue;
  if (!isBeingTyped || row.task !== element("task").defaultValue) element("task").value = row.task;
  element("task").defaultValue = row.task;
  element("drop").firstChild.textContent = row.dropped ? "Restore" : "Drop";
  element("success").ariaPressed = row.outcome === "success";
  element("failure").ariaPressed = row.outcome === "failure";
  element("hold-out").ariaPressed = row.held_out;
  drawOverlays(episode);
  subtasks.show(episode);
}

function drawFrame() {
  element("play").firstChild.textContent = player.playing ? "Pause" : "Play";
  element("seek").value = player.frame;
  element("clock").textContent = `${(player.frame / episode.fps).toFixed(2)} s, frame ${player.frame}`;
  moveCursor(player.frame, episode);
  subtasks.drawFrame();
  clicks.drawMarks();
}

// Edits

function send(message) {
  return new Promise((resolve, reject) => {
    const socket = new WebSocket(`ws://${location.host}/edit`);
    socket.onopen = () => socket.send(JSON.stringify(message));
    socket.onmessage = ({data}) => {
      resolve(JSON.parse(data));
      socket.close();
    };
    socket.onclose = () => reject(new Error(GONE));
  });
}

async function edit(message, verb) {
  const {error, changed, notes, shown} = await send({episode: episode.row.episode, ...message});
  if (error) throw new Error(error);
  Object.assign(episode, shown);
  drawEdits();
  await loadTable();
  const which = changed.length === 1 ? `episode ${changed[0]}` : count(changed.length, "episode");
  say([changed.length ? `${verb} ${which}.` : "Nothing changed.", ...notes.slice(0, 3)].join(" "));
}

function changeClicks(change) {
  const number = episode.row.episode;
  inTurn(async () => {
    const reply = await send({episode: number, clicks: change});
    if (reply.error) throw new Error(reply.error);
    if (number === episode.row.episode) clicks.show(reply.clicks);
    say(`Saved the clicks of episode ${number}.`);
  });
}

// Make a change to the open episode, or to all listed ones. That choice lasts for one edit, to be safe.
function change(values, verb) {
  const scope = element("scope").value === "listed" ? {query: query()} : {};
  element("scope").value = "one";
  return edit({change: values, ...scope}, verb);
}

// Each takes the frame at which the button was pressed. A trim by hand is for the open episode alone.
const ACTIONS = {
  "drop": () => change({dropped: !episode.row.dropped}, episode.row.dropped ? "Restored" : "Dropped"),
  "success": () => change({success: true}, "Success:"),
  "failure": () => change({success: false}, "Failure:"),
  "hold-out": () => change({held_out: !episode.row.held_out}, episode.row.held_out ? "No longer held out:" : "Held out"),
  "trim-start": frame => edit({change: {trim: `${frame}:${frame < episode.trim[1] ? episode.trim[1] : ""}`}}, "Trimmed"),
  "trim-end": frame => edit({change: {trim: `${frame >= episode.trim[0] ? episode.trim[0] : ""}:${frame + 1}`}}, "Trimmed"),
  "trim-idle": () => change({trim_idle: true}, "Trimmed"),
  "reset": () => change({reset: true}, "Took back the edits of"),
  "undo": () => edit({undo: true}, "Undid the last edit, of"),
  "next": () => step(1),
  "previous": () => step(-1),
};
for (const [id, action] of Object.entries(ACTIONS)) {
  element(id).onclick = () => {
    const frame = player.frame;
    inTurn(() => action(frame));
  };
}

element("task-form").onsubmit = event => {
  event.preventDefault();
  const task = element("task").value;
  element("task").blur();
  inTurn(() => change({task}, "Changed the task of"));
};
element("play").onclick = () => player.toggle();
element("seek").oninput = event => player.pauseAt(Number(event.target.value));
element("back").onclick = () => {
  player.pauseAt(player.frame);
  document.querySelector("main").classList.remove("watching");
};
element("filters").oninput = () => reorder(() => ({page: 0}));
element("previous-page").onclick = () => reorder(() => ({page: Math.max(order.page - 1, 0)}));
element("next-page").onclick = () => reorder(() => ({page: order.page + 1}));
for (const heading of document.querySelectorAll("[data-sort]")) {
  const sort = heading.dataset.sort;
  heading.onclick = () => reorder(() => ({sort, descending: sort === order.sort && !order.descending, page: 0}));
}
onchange = event => event.target.matches("select") && event.target.blur();  // so that the keys work again

// Keys go by their position on the keyboard, so they work in every layout.
onkeydown = event => {
  if (event.target.matches("input:not([type=range]), select")) {
    const opensFirst = event.code === "Enter" && event.target.id === "search";
    if (event.code === "Escape" || opensFirst) event.target.blur();
    if (opensFirst) inTurn(() => table.rows.length && open(table.rows[0].episode));
    return;
  }
  const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
  const isUndo = isShortcut && event.key === "z";
  if (isShortcut && !isUndo) return;
  const code = isUndo ? "KeyU" : event.code;
  const button = [...document.querySelectorAll("[data-key]")].find(({dataset}) => dataset.key === code);
  if (code === "Slash") element("search").select();
  else if (!episode && code !== "KeyJ") return;
  else if (code === "KeyT") element("task").select();
  else if (code === "ArrowLeft" || code === "ArrowRight") {
    const frames = event.shiftKey ? Math.round(episode.fps) : 1;
    player.pauseAt(player.frame + (code === "ArrowLeft" ? -frames : frames));
  } else if (!button) return;
  else if (!event.repeat) button.click();
  event.preventDefault();
};

function openFromAddress() {
  if (/^#\d+$/.test(location.hash)) inTurn(() => open(location.hash.slice(1)));
}
onhashchange = openFromAddress;
inTurn(loadTable);
openFromAddress();
