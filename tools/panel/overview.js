// Four numbers, what is wrong, and the team at work.

import { get } from "./api.js";
import { h } from "./dom.js";
import { graph } from "./graph.js";
import { badge, card, controls, counted, empty, link, listing, named, number, span, sum, table } from "./parts.js";

const tile = (name, href, value, detail, isBad) =>
  h(isBad ? "a.tile.bad" : "a.tile", { href }, h("span", name), h("strong", number(value)), h("span", detail));

function tiles({ messages, agents, queues }) {
  const [missed, longest] = [sum(agents, (agent) => agent.missed_heartbeats), Math.max(0, ...queues.map((queue) => queue.waited_seconds))];
  return h(
    "div.tiles",
    tile("In flight", "#/messages?state=in_flight", messages.in_flight, `${number(messages.done)} done · ${number(messages.parked)} parked`),
    tile("Queued", "#/messages?state=queued", messages.queued, longest ? `the longest for ${span(longest * 1e3)}` : "none waits for an agent"),
    tile("Agent load", "#/agents", sum(agents, (agent) => agent.load), `of ${number(sum(agents, (agent) => agent.max_concurrency))} slots · ${agents.length} online`),
    tile("Missed heartbeats", "#/agents", missed, missed ? "an agent is silent" : "no agent is silent", missed > 0),
  );
}

function problems({ problems, examples }) {
  const item = (words) => h("li", h("span", words), Object.hasOwn(examples, words) && link("trace", examples[words], "See the trace"));
  return problems.length ? h("ul.problems", { "aria-label": "Problems" }, problems.map(item)) : h("p.fine", "Nothing is wrong.");
}

function queues(status) {
  const rows = status.queues.map(({ target, waiting, unfinished, waited_seconds, agents }) => [
    JSON.stringify(target),
    listing({ target: target.name }, named(target)),
    number(waiting),
    number(unfinished),
    waiting ? span(waited_seconds * 1e3) : "–",
    agents,
    ["capability", "role", "agent"].includes(target.type) && !target.namespace && controls(status, target),
  ]);
  return rows.length ? table(["Target", "#Depth", "#Unfinished", "#First has waited", "#Agents", ""], rows) : empty("Every message has ended.");
}

function running({ running }) {
  const rows = running.slice(0, 8).map(({ id, agent, target, last_ack, seconds, waiting_on }) => [
    id,
    link("trace", id, target.name),
    agent,
    badge(waiting_on.length ? "waiting" : last_ack),
    span(seconds * 1e3),
  ]);
  return rows.length ? table(["Task", "Agent", "State", "#For"], rows) : empty("No handler is running.");
}

export async function overview({ status }) {
  return [
    h("h1.unseen", "Overview"),
    tiles(status),
    problems(status),
    status.messages.parked > 0 && h("p.parked", h("span", `Waiting for a signal, such as an approval: ${counted(status.messages.parked, "message")}`), listing({ state: "parked" }, "See which")),
    h("div.columns", card("Who sends to whom", graph(status, await get("v1/stats"))), card("Running longest", running(status))),
    card("Queues", queues(status)),
  ];
}
