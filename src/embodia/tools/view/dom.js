// This module builds the page's elements. A text always becomes a text node, as users wrote many of them.

export const element = id => document.getElementById(id);

export function make(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

const SECONDS_SHOWN = 5;
let statusTimer;

// Show a message at the foot of the page. An error stays until the next message.
export function say(text, isError = false) {
  clearTimeout(statusTimer);
  element("status").textContent = text;
  element("status").className = isError ? "error" : "";
  if (!isError) statusTimer = setTimeout(() => element("status").replaceChildren(), 1000 * SECONDS_SHOWN);
}
