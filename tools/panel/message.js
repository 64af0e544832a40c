// One message, with its history and context. A dead letter also has its snapshots.

import { get, path, post } from "./api.js";
import { h } from "./dom.js";
import { badge, button, card, empty, excerpt, facts, form, heading, json, link, named, number, remedies, span, table, time } from "./parts.js";

function about({ message, state, usage, retry_at, ended_at }) {
  const list = (items) => (items.length ? items.join(", ") : null);
  return facts([
    ["State", badge(state)],
    ["Type", message.type],
    ["To", named(message.target)],
    ["From", message.source],
    ["Trace", link("trace", message.id, message.trace_id ?? message.id)],
    ["Parent", message.parent_id && link("message", message.parent_id)],
    ["Scope", message.scope_id && link("scopes", message.scope_id)],
    ["Published", time(message.created_at)],
    ["Next attempt", retry_at && time(retry_at)],
    ["Ended", ended_at && time(ended_at)],
    ["Tags", list(Object.entries(message.tags ?? {}).map((tag) => tag.join("=")))],
    ["Attachments", list((message.attachments ?? []).map((attachment) => attachment.ref ?? attachment))],
    ["Tokens", usage && `${number(usage.input_tokens)} in, ${number(usage.output_tokens)} out`],
  ]);
}

function history(attempts) {
  const rows = attempts.map(({ lease, agent, delivered_at, ended_at, last_ack, outcome, error, progress }) => [
    lease,
    time(delivered_at),
    agent,
    last_ack,
    badge(outcome ?? "running"),
    ended_at && span(new Date(ended_at) - new Date(delivered_at)),
    error ? h("span.bad", error) : progress !== undefined && excerpt(progress),
  ]);
  return rows.length ? table(["Delivered", "Agent", "Last ACK", "Outcome", "#Took", "Error or progress"], rows) : empty("No agent has had it.");
}

function signal(id, name) {
  const submit = ({ payload }) => post(path`v1/messages/${id}/signals/${name}`, JSON.parse(payload));
  const fields = [h("label", "Its payload, as JSON", h("input", { name: "payload", value: "true", required: true })), h("button", "Send the signal")];
  return card(`It waits for signal ${name}`, form("form.compose", submit, `Sent ${name}`, fields));
}

async function context({ conversation_id, snapshot_version }) {
  const heading = `Context ${conversation_id}, version ${snapshot_version}`;
  try {
    return card(heading, json((await get(path`v1/contexts/${conversation_id}?snapshot_version=${snapshot_version}`)).state));
  } catch (error) {
    return card(heading, empty(error.message));
  }
}

async function snapshots(id) {
  const { agent_state, call_chain } = await get(path`v1/dead/${id}`);
  const rows = call_chain.map((call) => [call.id, link("message", call.id), named(call.target), call.handled_by, badge(call.state)]);
  return [agent_state && card("The agent, when it failed", json(agent_state)), card("Call chain", table(["Message", "To", "Handled by", "State"], rows))];
}

export async function message({ id }) {
  const report = await get(path`v1/messages/${id}`);
  const { message, state, error, result, attempts, waiting_for = [] } = report;
  const isLetter = state === "dead" && !report.step;
  const cancel = button("Cancel", () => post(path`v1/messages/${id}/cancel`), `Cancelled ${id}`, `Cancel ${id} and all that descends from it?`);
  return [
    heading(`Message ${id}`, isLetter ? remedies(id) : !report.ended_at && cancel),
    error && h("ul.problems", h("li", `${error.code}: ${error.message}`)),
    waiting_for.map((name) => signal(id, name)),
    h("div.columns.even", card("About", about(report)), card("Payload", json(message.payload))),
    card("Attempts", history(attempts)),
    state === "done" && card("Result", json(result)),
    message.context_ref && (await context(message.context_ref)),
    isLetter && (await snapshots(id)),
  ];
}
