"use strict";
// Building blocks. Whatever comes from a run is appended as a string, and so stays text.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const refill = (element, ...children) => (element.replaceChildren(), fill(element, {}, children));
const faint = (...children) => el("span", { class: "faint" }, children);
const classes = (states) => Object.keys(states).filter((name) => states[name]).join(" ");
const labelled = (...children) => el("label", {}, children);

const count = (value) => value.toLocaleString("en");
const fixed = (value) => (value == null ? "?" : value.toFixed(2));
const signed = (value) => (value > 0 ? "+" : "") + fixed(value);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function blend(from, to, share) {
  const within = Math.max(0, Math.min(1, share || 0));
  return `rgb(${from.map((start, n) => Math.round(start + (to[n] - start) * within))})`;
}

// From red through yellow to green, so that no reward looks like the grey of a path that is filtered out.
const rewardColour = (share) =>
  share > 0.5 ? blend([250, 232, 160], [104, 200, 140], 2 * share - 1) : blend([246, 168, 160], [250, 232, 160], 2 * share);
const advantageColour = (value) =>
  blend([190, 196, 206], value > 0 ? [24, 90, 210] : [224, 96, 16], Math.sqrt(Math.abs(value) / 2));

function chip(colour) {
  const made = el("span", { class: "chip" });
  made.style.background = colour;
  return made;
}

function marked(text, sought) {
  if (!sought) return text;
  const pattern = new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((piece, n) => (n % 2 ? el("mark", {}, piece) : piece));
}
