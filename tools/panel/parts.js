// What several views share.

import { path, post, remove } from "./api.js";
import { h } from "./dom.js";

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
export const named = (target) => (Array.isArray(target) ? target.map(named).join(", ") : `${target.type} ${target.name}${target.namespace ? ` in ${target.namespace}` : ""}`);
export const title = ({ step, message }) => (step ? `step ${message.target.name}` : (message.target.name ?? named(message.target)));

export function span(millis) {
  if (millis < 10) return `${millis.toFixed(1)} ms`;
  if (millis < 1e3) return `${millis.toFixed(0)} ms`;
  if (millis < 120e3) return `${(millis / 1e3).toFixed(1)} s`;
  return millis < 7200e3 ? `${(millis / 60e3).toFixed(0)} min` : `${(millis / 3600e3).toFixed(1)} h`;
}

export function time(text) {
  const at = new Date(text);
  const isToday = at.toDateString() === new Date().toDateString();
  return h("time", { datetime: text, title: text }, isToday ? at.toLocaleTimeString() : at.toLocaleString());
}

export const badge = (state) => h("span.badge", { "data-state": state }, state.replace("_", " "));
export const link = (view, id, ...text) => h("a", { href: `#/${view}/${encodeURIComponent(id)}` }, text.length ? text : id);
export const listing = (filter, ...text) => h("a", { href: `#/messages?${new URLSearchParams(filter)}` }, text);
export const card = (heading, ...content) => h("section.card", { "data-key": heading }, h("h2", heading), content);
export const empty = (...words) => h("p.empty", words);
export const heading = (text, ...actions) => h("div.heading", h("h1", text), h("div.actions", actions));
export const excerpt = (value) => h("span.excerpt", typeof value === "string" ? value : JSON.stringify(value));
export const facts = (pairs) => h("dl", pairs.filter(([, value]) => value != null && value !== false).map(([name, value]) => [h("dt", name), h("dd", value)]));

const MOST_CHARACTERS = 100_000;

export function json(value) {
  const text = JSON.stringify(value, null, 2);
  return h("pre", { tabindex: 0 }, text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}\n… \`tapebus show --json\` has the rest` : text);
}

/** A heading that starts with `#` is over numbers. Each row is its key, and then its cells. */
export function table(headings, rows) {
  const cell = (tag, column) => `${tag}${headings[column].startsWith("#") ? ".number" : ""}`;
  const head = headings.map((text, column) => h(cell("th", column), { scope: "col" }, text.replace("#", "")));
  const body = rows.map(([key, ...cells]) => h("tr", { "data-key": key }, cells.map((content, column) => h(cell("td", column), content))));
  return h("div.scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

let fading;

export function notify(text, isError) {
  const notice = document.getElementById("notice");
  Object.assign(notice, { textContent: text, className: isError ? "bad" : "" });
  clearTimeout(fading);
  fading = setTimeout(() => (notice.textContent = ""), isError ? 10_000 : 3000);
}

/** Does something, says how it went, and shows what has changed. */
export async function act(work, done) {
  try {
    await work();
    if (done) notify(done);
  } catch (error) {
    notify(error.message, true);
  }
  dispatchEvent(new Event("stale"));
}

export function button(text, work, done, question) {
  // By a double click's second half, another row may be under the pointer.
  const onclick = (event) => event.detail < 2 && (!question || confirm(question)) && act(work, done);
  return h("button", { type: "button", "data-key": text, onclick }, text);
}

export function form(selector, submit, done, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    act(() => submit(Object.fromEntries(new FormData(event.target)), event.target), done);
  };
  return h(selector, { onsubmit }, fields);
}

export const isHeld = (status, target) => status.held.some((held) => held.type === target.type && held.name === target.name);

export function controls(status, target) {
  const control = (text, done) => {
    const element = button(text, () => post("v1/control", { action: text.toLowerCase(), target }), `${done} ${named(target)}`);
    // Pause and Resume are one button, so that it keeps the focus.
    if (text !== "Step") element.dataset.key = "hold";
    return element;
  };
  return h("div.actions", isHeld(status, target) ? [control("Resume", "Resumed"), control("Step", "Let one message through to")] : control("Pause", "Paused"));
}

export const remedies = (id) => [
  button("Redrive", () => post(path`v1/dead/${id}/redrive`), `Redrove ${id}`),
  button("Discard", () => remove(path`v1/dead/${id}`), `Discarded ${id}`, `Discard ${id}? It ends as cancelled, for good.`),
];

export function pager(view, query, next) {
  const from = (cursor, text) => h("a", { href: `#/${view}?${new URLSearchParams({ ...query, cursor })}` }, text);
  return h("nav.pager", { "aria-label": "Pages" }, query.cursor ? from("", "← Newest") : null, next ? from(next, "Older →") : null);
}
