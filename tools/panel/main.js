// Chooses the view that the address names, and keeps it fresh.

import { agents } from "./agents.js";
import { Refused, get, session, signIn, signOut } from "./api.js";
import { dead } from "./dead.js";
import { h, patch } from "./dom.js";
import { message } from "./message.js";
import { messages } from "./messages.js";
import { overview } from "./overview.js";
import { act, button, card, empty, form, heading } from "./parts.js";
import { scopes } from "./scopes.js";
import { trace } from "./trace.js";

const VIEWS = new Map(Object.entries({ "": overview, agents, messages, dead, scopes, trace, message }));
const TABS = [["", "Overview"], ["agents", "Agents"], ["messages", "Messages"], ["dead", "Dead letters"], ["scopes", "Scopes"]];
const REFRESH_MS = 1000;
const [header, main] = ["header", "main"].map((tag) => document.querySelector(tag));
let [turn, timer, shown, isFrozen] = [0, null, null, false];

function route() {
  const [, view = "", id = "", query] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)$/) ?? [];
  return { view, id: decodeURIComponent(id), query: Object.fromEntries([...new URLSearchParams(query)].filter(([, value]) => value)) };
}

function toggleTheme() {
  const isDark = localStorage.theme ? localStorage.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
}

function bar(view, status, isCutOff) {
  const brand = h("span.brand", h("img", { src: "panel/icon.svg", alt: "" }), "tapebus");
  if (!session.token) return [brand];
  const counts = { "": status?.problems.length, dead: status?.messages.dead };
  const tab = ([name, text], place) =>
    h("a", { href: `#/${name}`, "aria-current": name === view && "page", title: `Key ${place + 1}` }, text, counts[name] > 0 && h("span.count", counts[name]));
  const find = ({ id }, fields) => {
    location.hash = `#/trace/${encodeURIComponent(id.trim())}`;
    fields.reset();
  };
  const enter = ({ namespace }) => (session.namespace = namespace.trim());
  const live = button(isCutOff ? "Reconnecting" : isFrozen ? "Frozen" : "Live", () => (isFrozen = !isFrozen));
  Object.assign(live.dataset, { key: "live", state: live.textContent });
  live.title = "Stop or start refreshing";
  return [
    brand,
    h("nav", { "aria-label": "Views" }, TABS.map(tab)),
    form("form.find", find, null, h("input", { name: "id", placeholder: "Find an id  /", "aria-label": "Find a trace or message by its id", required: true })),
    form("form.namespace", enter, null, h("input", { name: "namespace", value: session.namespace, placeholder: "Namespace", "aria-label": "Namespace" })),
    live,
    button("Theme", toggleTheme),
    button("Sign out", signOut),
  ];
}

function welcome() {
  const submit = async ({ token }) => {
    session.token = token.trim();
    await get("v1/status").catch((error) => {
      session.clear();
      throw error;
    });
  };
  const fields = [h("label", "Or paste an admin's token", h("input", { name: "token", type: "password", autocomplete: "off", required: true })), h("button", "Sign in")];
  return card("Sign in", h("p", "Run ", h("code", "tapebus panel"), " where the bus is, and open the link that it prints."), form("form.compose", submit, null, fields));
}

async function refresh() {
  const [mine, address] = [++turn, `${location.hash} ${!session.token}`];
  clearTimeout(timer);
  let [status, content, place, isCutOff] = [null, null, {}, false];
  try {
    place = route();
    status = session.token && (await get("v1/status"));
    content = status ? await (VIEWS.get(place.view) ?? overview)({ ...place, status }) : welcome();
  } catch (error) {
    if (error.status === 401 && mine === turn) {
      session.clear();
      return refresh();
    }
    // What was last seen stays up while the server is away.
    isCutOff = !status && (!(error instanceof Refused) || error.status >= 500);
    if (!isCutOff || shown !== address) content = [heading(isCutOff ? "The bus cannot be reached" : "This cannot be shown"), empty(error.message)];
  }
  if (mine !== turn) return;
  patch(header, bar(place.view, status, isCutOff));
  if (content) {
    if (shown !== address) main.replaceChildren();
    patch(main, [content].flat(Infinity).filter(Boolean));
    if (shown && shown !== address) main.focus({ preventScroll: true }), scrollTo(0, 0);
    shown = address;
  }
  document.title = status?.problems?.length ? `(${status.problems.length}) tapebus` : "tapebus";
  // A search that takes long is repeated no sooner for it, and a hidden tab costs the bus nothing.
  if (session.token && !isFrozen && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function navigate() {
  const code = location.hash.match(/^#sign-in\/(.*)/)?.[1];
  if (!code) return refresh();
  history.replaceState(null, "", "#/");
  act(() => signIn(code).catch((error) => Promise.reject(error.status === 401 ? new Error("That link has been used, or is over an hour old.") : error)));
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape") main.focus({ preventScroll: true });
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (TABS[event.key - 1]) location.hash = `#/${TABS[event.key - 1][0]}`;
  if (event.key !== "/") return;
  event.preventDefault();
  header.querySelector(".find input")?.focus();
});
addEventListener("hashchange", navigate);
addEventListener("stale", refresh);
document.addEventListener("visibilitychange", () => isFrozen || refresh());
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
navigate();
