// Who sends to whom, in columns by their distance from outside.

import { h } from "./dom.js";
import { counted, empty, number } from "./parts.js";

const [WIDTH, HEIGHT, COLUMN, ROW, MARGIN] = [140, 46, 215, 68, 16];
const MOST_NODES = 40;
const OUTSIDE = "outside";
const keyOf = (name) => (name == null ? OUTSIDE : `agent ${name}`);
let lastAttempts = new Map();

function collect(status, stats) {
  const [nodes, edges] = [new Map(), new Map()];
  const join = (from, to, more) => {
    const key = JSON.stringify([from, to]);
    edges.set(key, { key, from, to, attempts: 0, ...edges.get(key), ...more });
  };
  for (const { agent_id: name, lifecycle, load, max_concurrency } of status.agents) {
    nodes.set(keyOf(name), { name, state: lifecycle, detail: `${lifecycle} · ${load} of ${max_concurrency}`, filter: { agent: name } });
  }
  for (const { from, to, attempts } of stats.flows) {
    for (const name of [from, to].filter((name) => !nodes.has(keyOf(name)))) {
      nodes.set(keyOf(name), name == null ? { name: OUTSIDE, state: OUTSIDE, detail: "callers" } : { name, state: "offline", detail: "not online", filter: { agent: name } });
    }
    join(keyOf(from), keyOf(to), { attempts });
  }
  for (const { target, waiting } of status.queues.filter((queue) => queue.waiting && !queue.agents)) {
    const [key, filter] = [`${target.type} ${target.name}`, { target: target.name, state: "queued" }];
    nodes.set(key, { name: target.name, state: "unserved", detail: `${number(waiting)} queued · no agent`, filter });
  }
  for (const { agent, waiting_on } of status.running) {
    for (const target of waiting_on) join(keyOf(agent), `${target.type} ${target.name}`, { isAwaited: true });
  }
  const shown = new Map([...nodes].slice(0, MOST_NODES));
  const isShown = ({ from, to }) => from !== to && shown.has(from) && shown.has(to);
  return { nodes: shown, edges: [...edges.values()].filter(isShown), hidden: nodes.size - shown.size };
}

function arrange(nodes, edges) {
  const columns = [];
  // An agent stands after its busiest sender, so that one stray message moves nothing.
  const busiest = new Map(edges.toSorted((one, other) => one.attempts - other.attempts).map(({ from, to }) => [to, from]));
  const place = (keys, depth) => {
    const fresh = keys.filter((key) => nodes.get(key).depth == null).sort();
    if (!fresh.length) return;
    for (const key of fresh) (columns[depth] ??= []).push(Object.assign(nodes.get(key), { depth }));
    place([...busiest.keys()].filter((key) => fresh.includes(busiest.get(key))), depth + 1);
  };
  place([...new Set(busiest.values())].filter((key) => !busiest.has(key)), 0);
  for (const key of [...nodes.keys()].sort()) place([key], Math.min(1, columns.length));
  const rows = Math.max(...columns.map((column) => column.length));
  for (const column of columns) {
    column.forEach((node, row) => Object.assign(node, { x: MARGIN + node.depth * COLUMN, y: MARGIN + (row + (rows - column.length) / 2) * ROW }));
  }
  return [2 * MARGIN + (columns.length - 1) * COLUMN + WIDTH + 30, 2 * MARGIN + (rows - 1) * ROW + HEIGHT];
}

function arrow({ key, from, to, attempts, isAwaited }, nodes) {
  const [one, other] = [nodes.get(from), nodes.get(to)];
  const offset = HEIGHT / 2 + (other.depth > one.depth ? 0 : 10);
  const [x1, x2] = [one.x + (other.depth < one.depth ? 0 : WIDTH), other.x + (other.depth > one.depth ? -2 : WIDTH + 2)];
  const [out, back] = [other.depth < one.depth ? -40 : 40, other.depth > one.depth ? -40 : 40];
  const [y1, y2] = [one.y + offset, other.y + offset];
  const d = `M${x1} ${y1}C${x1 + out} ${y1} ${x2 + back} ${y2} ${x2} ${y2}`;
  const state = isAwaited ? "awaited" : attempts > (lastAttempts.get(key) ?? attempts) ? "busy" : "quiet";
  const drawn = { d, "data-key": key, "data-state": state, "stroke-width": 1.2 + Math.min(2.5, Math.log10(1 + attempts)), "marker-end": "url(#tip)" };
  return h("path.edge", drawn, h("title", `${one.name} → ${other.name}: ${counted(attempts, "attempt")}`));
}

function box([key, { name, state, detail, filter, x, y }]) {
  const onclick = () => (location.hash = `#/messages?${new URLSearchParams(filter)}`);
  return h(
    "g.node",
    { "data-key": key, "data-state": state, transform: `translate(${x} ${y})`, onclick },
    h("title", name),
    h("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    h("text.name", { x: 12, y: 20 }, name.length > 16 ? `${name.slice(0, 15)}…` : name),
    h("text.detail", { x: 12, y: 36 }, detail),
  );
}

export function graph(status, stats) {
  const { nodes, edges, hidden } = collect(status, stats);
  if (!nodes.size) return empty("No agent is online. Start one with ", h("code", "tapebus work"), ", and it appears here.");
  const [width, height] = arrange(nodes, edges);
  const tip = h("marker", { id: "tip", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 9, markerHeight: 9, markerUnits: "userSpaceOnUse", orient: "auto" }, h("path", { d: "M0 0L8 4L0 8z" }));
  const frame = { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": "Who sends to whom. The Agents view has the same as a table." };
  const drawing = h("svg.graph", frame, h("defs", tip), edges.map((edge) => arrow(edge, nodes)), [...nodes].map(box));
  lastAttempts = new Map(edges.map(({ key, attempts }) => [key, attempts]));
  return [drawing, h("p.hint", "A dashed line is a handler waiting for an answer.", hidden > 0 && ` ${counted(hidden, "more agent")} not drawn.`)];
}
