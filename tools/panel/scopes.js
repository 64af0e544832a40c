// Open scopes, and writing into one as a human.

import { get, path, post, search } from "./api.js";
import { h } from "./dom.js";
import { badge, card, controls, empty, excerpt, form, heading, link, listing, table, time, title } from "./parts.js";

const hold = (status, name) => controls(status, { type: "scope", name });

function list(status, open) {
  const rows = open.map(({ scope_id: id, parent_id, owner, members }) => [id, link("scopes", id), parent_id, owner, members.join(", "), hold(status, id)]);
  const none = empty("No scope is open. A scope is a room that agents share; open one with ", h("code", "tapebus scope open"), ".");
  return [heading("Scopes"), h("section.card", rows.length ? table(["Scope", "Within", "Owner", "Members", ""], rows) : none)];
}

async function room(status, id, scope) {
  const { reports } = await search({ scope_id: id });
  // Each member's copy of a broadcast would repeat it.
  const broadcasts = new Map(reports.filter(({ message }) => message.target.type === "scope").map(({ message }) => [message.id, message]));
  const isCopy = ({ id, parent_id, source }) => broadcasts.has(id) && broadcasts.has(parent_id) && broadcasts.get(parent_id).source === source;
  const rows = reports.filter((report) => !report.step && !isCopy(report.message)).map((report) => {
    const { id, created_at, source, payload } = report.message;
    return [id, time(created_at), source, link("message", id, title(report)), badge(report.state), excerpt(typeof payload?.text === "string" ? payload.text : payload)];
  });
  const say = async ({ text }, fields) => {
    await post(path`v1/scopes/${id}/messages`, { text });
    fields.reset();
  };
  const fields = scope && [h("label", `Write to ${scope.members.join(", ") || "the members"}`, h("input", { name: "text", required: true, autocomplete: "off" })), h("button", "Send")];
  return [
    heading(`Scope ${id}`, scope && hold(status, id)),
    scope ? form("form.compose", say, "Sent", fields) : h("p.hint", "It is not open."),
    card("Newest messages", rows.length ? table(["Published", "From", "To", "State", "Says"], rows) : empty("Nothing has been said here.")),
    h("nav.pager", listing({ scope_id: id }, "All of its messages →")),
  ];
}

export async function scopes({ status, id }) {
  const open = await get("v1/scopes");
  return id ? room(status, id, open.find((scope) => scope.scope_id === id)) : list(status, open);
}
