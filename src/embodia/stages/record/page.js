// Keys are named by their position on the keyboard, whatever its layout. A move is right, nearer and up.
const MOVES = {KeyW: [0, -1, 0], KeyS: [0, 1, 0], KeyA: [-1, 0, 0], KeyD: [1, 0, 0],
               KeyQ: [0, 0, -1], KeyE: [0, 0, 1], KeyX: [0, 0, 0]};
const COMMANDS = {Space: "grip", Enter: "keep", KeyR: "redo", Backspace: "discard"};
const ALIASES = {ArrowUp: "KeyW", ArrowDown: "KeyS", ArrowLeft: "KeyA", ArrowRight: "KeyD",
                 NumpadEnter: "Enter", ShiftLeft: "Shift", ShiftRight: "Shift"};
// These commands end the scene. The page says so at once, as the next scene takes a while to build.
const ACKNOWLEDGEMENTS = {keep: "Keeping it.", discard: "Discarded.", redo: "Starting this scene again."};
const SMALL_STEP = 0.3;  // of a full step, while Shift is held
const TAP_MS = 220;  // before a held key starts to repeat
const STEP_MS = 100;  // between its repeats
const RECONNECT_MS = 1000;
const TAKEN_OVER = 4000;  // the server closes with this code when a newer tab connects

const element = id => document.getElementById(id);
const held = new Set();
const tapped = new Set();  // a tap counts even if it ends before the picture comes
let socket;
let state = {phase: "starting"};
let waiting = true;  // for the answer to the last message; only one is ever under way
let command = null;  // to send before any further move
let ending = null;  // the command that ends this scene, from its key until the next scene is shown
let smallSteps = false;
let nextMoveAt = 0;
let timer;

function connect() {
  socket = new WebSocket(`ws://${location.host}/arm`);
  socket.onopen = () => send({do: "look"});
  socket.onmessage = message => {
    waiting = false;
    if (!command) ending = null;  // or else this answers an earlier move
    update(JSON.parse(message.data));
    sendNext();
  };
  socket.onclose = event => {
    waiting = true;
    command = null;
    ending = null;
    releaseKeys();
    if (state.phase === "finished") return;
    update({phase: event.code === TAKEN_OVER ? "elsewhere" : "lost"});
    if (event.code !== TAKEN_OVER) setTimeout(connect, RECONNECT_MS);
  };
}

function send(message) {
  waiting = true;
  socket.send(JSON.stringify(message));
}

// Send the pending command or else the held keys' move, unless an answer is still awaited.
function sendNext() {
  clearTimeout(timer);
  if (waiting) return;
  if (command) {
    if (command !== "grip") releaseKeys();  // or a key that is still down would move the next scene
    send({do: command});
    command = null;
    return;
  }
  const keys = [...new Set([...held, ...tapped])].filter(code => code in MOVES);
  if (!keys.length || state.phase !== "driving") {
    tapped.clear();
    return;
  }
  const now = performance.now();
  if (!tapped.size && now < nextMoveAt) {
    timer = setTimeout(sendNext, nextMoveAt - now);
    return;
  }
  nextMoveAt = now + (tapped.size ? TAP_MS : STEP_MS);
  tapped.clear();
  const move = [0, 1, 2].map(axis => keys.reduce((sum, code) => sum + MOVES[code][axis], 0));
  if (move.some(Boolean) || keys.includes("KeyX")) {
    const scale = smallSteps ? SMALL_STEP : 1;
    send({do: "move", move: move.map(amount => scale * amount)});
  }
}

// Queue a command. Between two scenes none is taken, or a second press would end a scene that nobody has seen.
function ask(name) {
  if (ending) return;
  command = name;
  if (name in ACKNOWLEDGEMENTS && (name !== "keep" || state.phase === "solved")) ending = name;
}

function releaseKeys() {
  held.clear();
  tapped.clear();
  draw();
}

onkeydown = event => {
  const code = ALIASES[event.code] ?? event.code;
  // Such a shortcut is the browser's, and may hide a keyup.
  if (event.ctrlKey || event.metaKey || event.altKey) return releaseKeys();
  if (!(code in MOVES || code in COMMANDS || code === "Shift")) return;
  event.preventDefault();
  smallSteps = event.shiftKey;
  if (event.repeat) return;
  held.add(code);
  if (code in MOVES) tapped.add(code);
  if (socket.readyState === WebSocket.OPEN && code in COMMANDS) ask(COMMANDS[code]);
  draw();
  sendNext();
};
onkeyup = event => {
  held.delete(ALIASES[event.code] ?? event.code);
  if (!tapped.size) smallSteps = event.shiftKey;
  draw();
  sendNext();
};
onblur = document.onvisibilitychange = releaseKeys;
onfocus = draw;

function update(changes) {
  state = {...state, ...changes};
  for (const group of ["views", "cameras"]) {
    Object.entries(changes[group] ?? {}).forEach(([title, picture], index) => {
      if (!element(group).children[index]) {
        element(group).appendChild(document.createElement("figure"))
          .append(new Image(), document.createElement("figcaption"));
      }
      const [image, caption] = element(group).children[index].children;
      image.src = picture;
      image.alt = caption.textContent = title;
    });
  }
  draw();
}

function draw() {
  const keyLabel = id => element(id).textContent;
  const overLimit = state.limit && state.steps > state.limit ? ` An evaluation would end at step ${state.limit}.` : "";
  document.body.dataset.phase = ending ? "between" : state.phase;
  element("status").textContent = ending ? `${ACKNOWLEDGEMENTS[ending]} Waiting for the simulator.` : {
    "starting": "Waiting for the simulator.",
    "driving": document.hasFocus() ? `${state.note} Time passes only while you hold a key.${overLimit}` : "Click here to drive.",
    "solved": `Solved! Enter keeps it, ${keyLabel("KeyR")} redoes it, and Backspace discards it.`,
    "too-long": `This episode is too long. ${keyLabel("KeyR")} redoes it, and Backspace discards it.`,
    "finished": `All ${state.kept} episodes are kept. You can close this tab.`,
    "lost": "The command is not answering. Kept episodes are safe; repeat it, and this page goes on.",
    "elsewhere": "Another tab is driving. Reload this one to take over.",
  }[state.phase];
  for (const key of document.querySelectorAll("kbd")) key.classList.toggle("held", held.has(key.id));
  if (!state.wanted) return;
  element("instruction").textContent = state.instruction;
  element("counts").textContent = `Seed ${state.seed} · Step ${state.steps} · Kept ${state.kept} of ${state.wanted}`;
  element("grip").textContent = `${state.grip ? "Open" : "Close"} the gripper`;
}

// Where the browser tells, the keys are named as they are printed.
navigator.keyboard?.getLayoutMap().then(layout => {
  for (const key of document.querySelectorAll("kbd[id^=Key]")) {
    key.textContent = layout.get(key.id)?.toUpperCase() ?? key.textContent;
  }
});
draw();
connect();
