// The newest messages that pass a filter.

import { search } from "./api.js";
import { h } from "./dom.js";
import { badge, empty, excerpt, form, heading, link, pager, table, time, title } from "./parts.js";

const STATES = ["queued", "in_flight", "retrying", "parked", "done", "dead", "cancelled"];
const TEXTS = { agent: "Agent", target: "Target", type: "Type", scope_id: "Scope", tag: "Tag (name=value)" };

function filterOf({ state, tag, since, until, cursor, ...texts }) {
  const [name, ...value] = (tag ?? "").split("=");
  return {
    ...texts,
    states: state && [state],
    tags: tag && [[name, value.join("=")]],
    since: since && new Date(since),
    until: until && new Date(until),
  };
}

function filters(query) {
  const apply = (fields) => (location.hash = `#/messages?${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`);
  const input = (name, label, type) => h("label", label, h("input", { name, type, value: query[name] }));
  const options = ["", ...STATES].map((value) => h("option", { value, selected: value === query.state }, value.replace("_", " ") || "any"));
  return form(
    "form.filters",
    apply,
    null,
    h("label", "State", h("select", { name: "state" }, options)),
    Object.entries(TEXTS).map(([name, label]) => input(name, label, "text")),
    input("since", "From", "datetime-local"),
    input("until", "Before", "datetime-local"),
    h("button", "Filter"),
  );
}

export async function messages({ query }) {
  const { reports, next } = await search(filterOf(query), query.cursor);
  const rows = reports.map((report) => {
    const { id, created_at, source, payload } = report.message;
    return [id, time(created_at), link("message", id, title(report)), badge(report.state), source, report.attempts.at(-1)?.agent, excerpt(payload), link("trace", id, "Trace")];
  });
  const none = Object.keys(query).length
    ? empty(next ? "None of the newest messages passes this filter. Older ones may." : "No message passes this filter.")
    : empty("No message has been published. Send one with ", h("code", "tapebus publish"), ".");
  const found = rows.length ? table(["Published", "To", "State", "From", "Handled by", "Payload", ""], rows) : none;
  return [heading("Messages"), filters(query), h("section.card", found), pager("messages", query, next)];
}
