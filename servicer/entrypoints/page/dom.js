// Building elements and writing numbers. The server joins the scripts into one module.

const $ = (selector) => document.querySelector(selector);

// Children that are strings become text nodes, so nothing from the server is read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Only what differs is touched, which keeps a selection, a choice or a tooltip through a refresh.
// Nodes with a data-key are matched by it, and others by their place.
function show(parent, nodes) {
  const keyOf = (node) => node?.dataset?.key;
  const keys = new Set(nodes.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  nodes.forEach((node, index) => {
    let old = parent.childNodes[index] ?? null;
    if (keyOf(old) !== keyOf(node)) {
      const moved = keyOf(node) && [...parent.children].find((child) => keyOf(child) === keyOf(node));
      old = parent.insertBefore(moved || node, old);
    }
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName === "#text" && node.nodeName === "#text" && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const NOTHING = "–";
const whole = (value) => Math.round(value).toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const speed = (value) => (!value ? NOTHING : value < 10 ? value.toFixed(1) : whole(value));
const shortName = (model) => model.split("/").findLast(Boolean) ?? model;
const NAME_END = 10;

// A name that is too long loses its middle: its end tells 4bit from 8bit.
function modelName(model) {
  const name = [...shortName(model)];
  return html("span", { class: "model", title: model },
    html("span", { class: "clip" }, name.slice(0, -NAME_END).join("")),
    html("span", {}, name.slice(-NAME_END).join("")));
}

function clock(timestamp) {
  const moment = new Date(timestamp * 1000);
  const time = moment.toLocaleTimeString("en-GB");
  if (moment.toDateString() === new Date().toDateString()) return time;
  return `${moment.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

function duration(seconds) {
  if (seconds === null) return NOTHING;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

function size(bytes) {
  if (bytes < 2 ** 30) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return `${Number((bytes / 2 ** 30).toFixed(1))} GiB`;
}
