// Dead letters.

import { search } from "./api.js";
import { h } from "./dom.js";
import { empty, heading, link, named, pager, remedies, table, time } from "./parts.js";

export async function dead({ query }) {
  const { reports, next } = await search({ dead: true }, query.cursor);
  const rows = reports.map(({ message: { id, target, created_at }, ended_at, attempts, error }) => [
    id,
    time(ended_at ?? created_at),
    link("message", id),
    named(target),
    attempts.length,
    h("span.bad", `${error.code}: ${error.message.slice(0, 300)}`),
    h("div.actions", remedies(id)),
  ]);
  const none = empty("There are no dead letters. A message that runs out of attempts waits here, with its snapshots, until you redrive or discard it.");
  return [heading("Dead letters"), h("section.card", rows.length ? table(["Died", "Message", "To", "#Attempts", "Error", ""], rows) : none), pager("dead", query, next)];
}
