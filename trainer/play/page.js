// The page requests one chunk at a time. It sends each request as late as the frame queue allows, with the current input.
"use strict";

const FULL_SCALE_PIXELS = 30; // the mouse motion in one frame that moves a delta axis by its scale
const KEY_DELTA_FRACTION = 0.5; // how far a key moves a delta axis, as a fraction of its scale
const LATENCY_DECAY = 0.9;
const FRAME_RATE_WINDOW_MS = 2000;
const HTTP_CONFLICT = 409;

const getElement = (id) => document.getElementById(id);
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

// The input
const heldKeys = new Set();
const tappedKeys = new Set(); // pressed since the last request, so that a short tap counts
const mouseMotion = { MouseX: 0, MouseY: 0, Wheel: 0 }; // since the last request

// The session
let session = null; // the response to /join, or null while this tab is not the player
let isPlaying = false;
let isPolicyPlaying = false;
let isStepPending = false;
let episodeNumber = 0; // incremented by each join and restart, so that an outdated response can be dropped

// The display. Times are in milliseconds.
let frameQueue = [];
let recentDrawTimes = [];
let nextFrameTime = 0;
let latency = 0;

async function postRequest(route, body) {
  const response = await fetch(route, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ player: session?.player, ...body }),
  });
  if (response.status === HTTP_CONFLICT) session = null;
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Returns a function that calls `handler`, and on an error pauses and shows the message.
function catchErrors(handler) {
  return async (...values) => {
    try {
      await handler(...values);
    } catch (error) {
      setPlaying(false);
      getElement("message").textContent = error instanceof TypeError ? "The server does not answer." : error.message;
    }
  };
}

async function decodeImage(base64Jpeg) {
  const image = new Image();
  image.src = `data:image/jpeg;base64,${base64Jpeg}`;
  await image.decode();
  return image;
}

function drawImage(image) {
  const screen = getElement("screen");
  if (screen.width !== image.width || screen.height !== image.height) {
    screen.width = image.width;
    screen.height = image.height;
  }
  screen.getContext("2d").drawImage(image, 0, 0);
}

async function showEpisode(episode) {
  frameQueue = [];
  session.startIndex = episode.startIndex;
  getElement("count").textContent = episode.frameCount;
  getElement("message").textContent = "";
  const buttons = [...getElement("thumbnails").children];
  buttons.forEach((button, index) => button.classList.toggle("selected", index === episode.startIndex));
  drawImage(await decodeImage(episode.frames[0]));
}

function createActionTable() {
  const table = getElement("actions");
  table.replaceChildren();
  for (const action of session.actions) {
    const keyNames = action.keys.map((key) => key.replace(/^Key|^Digit/, ""));
    const separator = action.kind === "button" ? " or " : " / ";
    const row = table.insertRow();
    row.insertCell().textContent = action.name;
    row.insertCell().textContent = keyNames.join(separator) || "unbound";
    row.insertCell(); // for an axis's value
  }
}

function createThumbnailButton(image, index) {
  const button = document.createElement("button");
  image.alt = `First frame ${index + 1}`;
  button.append(image);
  button.onclick = () => restartEpisode(index);
  return button;
}

const joinSession = catchErrors(async () => {
  episodeNumber += 1;
  session = await postRequest("join");
  getElement("fps").textContent = Number(session.fps.toFixed(1));
  getElement("policy").hidden = !session.hasPolicy;
  createActionTable();
  const thumbnails = await Promise.all(session.thumbnails.map(decodeImage));
  getElement("thumbnails").replaceChildren(...thumbnails.map(createThumbnailButton));
  await showEpisode(session);
  setPlaying(false);
});

const restartEpisode = catchErrors(async (startIndex) => {
  episodeNumber += 1;
  await showEpisode(await postRequest("restart", { startIndex }));
  getElement("screen").focus();
});

const saveEpisode = catchErrors(async () => {
  setPlaying(false);
  getElement("message").textContent = "Saving…";
  const response = await postRequest("save");
  getElement("message").textContent = response.message;
});

function getStatusText() {
  if (!session) return "Another tab is playing.";
  if (!isPlaying) return "Paused. Press a bound key or click the image to play.";
  return isPolicyPlaying ? "The policy is playing. Escape pauses." : "Playing. Escape pauses.";
}

function getPauseButtonText() {
  if (!session) return "Play here";
  return isPlaying ? "Pause" : "Play";
}

function setPlaying(shouldPlay) {
  isPlaying = shouldPlay && session !== null;
  getElement("pause").textContent = getPauseButtonText();
  getElement("policy").textContent = isPolicyPlaying ? "Take over" : "Hand over to the policy";
  getElement("status").textContent = getStatusText();
  if (!isPlaying) {
    heldKeys.clear();
    clearPendingInput();
    document.exitPointerLock();
    showActionValues(null);
  }
}

function clearPendingInput() {
  tappedKeys.clear();
  for (const name in mouseMotion) mouseMotion[name] = 0;
}

function isKeyActive(key) {
  return heldKeys.has(key) || tappedKeys.has(key);
}

// Returns an axis's input, from -1 to 1. It is bound to one mouse motion, or to a pair of keys.
function getAxisDeflection(action) {
  if (action.keys.length === 1) {
    const pixelsPerFrame = mouseMotion[action.keys[0]] / session.framesPerStep;
    return clamp(pixelsPerFrame / FULL_SCALE_PIXELS, -1, 1);
  }
  const [decreaseKey, increaseKey] = action.keys;
  return Number(isKeyActive(increaseKey)) - Number(isKeyActive(decreaseKey));
}

// Returns an action's value in the units of the game's tables.
function getActionValue(action) {
  if (action.kind === "button") return Number(action.keys.some(isKeyActive));
  const deflection = getAxisDeflection(action);
  if (action.kind === "delta") {
    const fraction = action.keys.length === 1 ? 1 : KEY_DELTA_FRACTION;
    return deflection * (action.scale ?? 1) * fraction;
  }
  const limit = deflection > 0 ? action.max : action.min;
  return clamp(action.rest + Math.abs(deflection) * (limit - action.rest), action.min, action.max);
}

// Shows one value per action, or the neutral values if `values` is null.
function showActionValues(values) {
  session?.actions.forEach((action, index) => {
    const neutralValue = action.rest ?? 0;
    const value = values?.[index] ?? neutralValue;
    const row = getElement("actions").rows[index];
    row.classList.toggle("active", value !== neutralValue);
    row.cells[2].textContent = action.kind === "button" ? "" : Number(value.toPrecision(3));
  });
}

const requestChunk = catchErrors(async () => {
  const requestedEpisode = episodeNumber;
  const requestTime = performance.now();
  const actionValues = session.actions.map(getActionValue);
  clearPendingInput();
  isStepPending = true;
  try {
    const chunk = await postRequest("step", { action: isPolicyPlaying ? null : actionValues });
    const images = await Promise.all(chunk.frames.map(decodeImage));
    latency = Math.max(performance.now() - requestTime, LATENCY_DECAY * latency);
    if (requestedEpisode !== episodeNumber) return;
    const firstFrameNumber = chunk.frameCount - images.length + 1;
    images.forEach((image, index) => {
      frameQueue.push({ image, actionValues: chunk.rows[index], number: firstFrameNumber + index });
    });
  } finally {
    isStepPending = false;
  }
});

function showFrameRate(now) {
  recentDrawTimes = recentDrawTimes.filter((time) => time > now - FRAME_RATE_WINDOW_MS);
  const intervalCount = recentDrawTimes.length - 1;
  const frameRate = intervalCount > 0 ? (intervalCount * 1000) / (now - recentDrawTimes[0]) : 0;
  getElement("rate").textContent = frameRate.toFixed(0);
}

// Runs at each refresh of the display: draws the frames that are due, and requests a chunk if the queue is short.
function updateDisplay(now) {
  requestAnimationFrame(updateDisplay);
  showFrameRate(now);
  if (!session) return;
  const framePeriod = 1000 / session.fps;
  if (frameQueue.length === 0) nextFrameTime = Math.max(nextFrameTime, now);
  // A slow display skips frames rather than fall behind.
  while (frameQueue.length > 0 && now >= nextFrameTime) {
    const frame = frameQueue.shift();
    drawImage(frame.image);
    showActionValues(isPlaying ? frame.actionValues : null);
    getElement("count").textContent = frame.number;
    recentDrawTimes.push(now);
    nextFrameTime += framePeriod;
  }
  const refillThreshold = Math.min(session.framesPerStep, latency / framePeriod + 1);
  if (isPlaying && !isStepPending && frameQueue.length <= refillThreshold) requestChunk();
}

function pressKey(code, event) {
  const isBound = session?.actions.some((action) => action.keys.includes(code));
  if (!isBound) return;
  event.preventDefault();
  if (!isPlaying) setPlaying(true);
  heldKeys.add(code);
  if (!event.repeat) tappedKeys.add(code);
}

addEventListener("keydown", (event) => {
  const isControlBound = heldKeys.has("ControlLeft") || event.code.startsWith("Control");
  const isShortcut = event.metaKey || (event.ctrlKey && !isControlBound);
  if (event.code === "Escape") setPlaying(false);
  else if (!isShortcut) pressKey(event.code, event);
});
addEventListener("keyup", (event) => {
  const wasHeld = heldKeys.delete(event.code);
  if (wasHeld) event.preventDefault();
});
addEventListener("mouseup", (event) => heldKeys.delete(`Mouse${event.button}`));
addEventListener("blur", () => setPlaying(false));
document.addEventListener("visibilitychange", () => {
  if (document.hidden) setPlaying(false);
});
document.addEventListener("pointerlockchange", () => {
  if (!document.pointerLockElement) setPlaying(false);
});

getElement("screen").onmousedown = (event) => {
  if (isPlaying) pressKey(`Mouse${event.button}`, event);
  setPlaying(true);
  const usesMouseMotion = session?.actions.some((action) => /^Mouse[XY]$/.test(action.keys[0]));
  if (usesMouseMotion) getElement("screen").requestPointerLock();
};
getElement("screen").oncontextmenu = (event) => event.preventDefault();
getElement("screen").onmousemove = (event) => {
  if (!isPlaying) return;
  mouseMotion.MouseX += event.movementX;
  mouseMotion.MouseY += event.movementY;
};
getElement("screen").onwheel = (event) => {
  if (!isPlaying) return;
  event.preventDefault();
  mouseMotion.Wheel -= event.deltaY;
};
getElement("pause").onclick = () => {
  if (session) setPlaying(!isPlaying);
  else joinSession();
};
getElement("restart").onclick = () => {
  if (session) restartEpisode(session.startIndex);
};
getElement("policy").onclick = () => {
  isPolicyPlaying = !isPolicyPlaying;
  setPlaying(true);
};
getElement("save").onclick = saveEpisode;

joinSession();
requestAnimationFrame(updateDisplay);
