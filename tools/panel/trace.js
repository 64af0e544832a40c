// One task, as a tree on a timeline.

import { get, path, send } from "./api.js";
import { h } from "./dom.js";
import { badge, button, counted, heading, link, span, sum, table, time, title } from "./parts.js";

const STAGES = ["queued", "working", "waiting", "parked"];
const DEEPEST = 12;

// `Date` stops at milliseconds, and a whole trace may take less.
const millis = (text) => Date.parse(text.replace(/\.\d+/, "")) + 1e3 * Number(text.match(/\.\d+/)?.[0] ?? 0);
const length = (hop) => sum(hop.stages, ([, spent]) => spent);

function bar(hop, start, whole) {
  let reached = millis(hop.report.message.created_at) - start;
  const share = (part) => `${(100 * part) / whole}%`;
  const stretches = hop.stages.map(([stage, spent]) => {
    const x = share((reached += spent) - spent);
    return h("rect", { x, width: share(Math.max(spent, whole / 300)), height: 14, "data-stage": stage }, h("title", `${stage} ${span(spent)}`));
  });
  return h("svg.bar", { height: 14, "aria-hidden": "true" }, stretches);
}

async function download(id) {
  const href = URL.createObjectURL(await (await send("GET", path`v1/traces/${id}/corpus`)).blob());
  h("a", { href, download: `${id}.jsonl` }).click();
  URL.revokeObjectURL(href);
}

export async function trace({ id }) {
  const { trace_id, hops, truncated } = await get(path`v1/traces/${id}`);
  const began = hops[0].report.message.created_at;
  const whole = Math.max(1e-3, ...hops.map((hop) => millis(hop.report.message.created_at) - millis(began) + length(hop)));
  const rows = hops.map((hop) => {
    const { message, state, attempts } = hop.report;
    const name = h("div", link("message", message.id, title(hop.report)), hop.problem && h(state === "parked" ? "p.hint" : "p.bad", hop.problem));
    const indent = Array.from({ length: Math.min(hop.depth, DEEPEST) }, () => h("i"));
    const times = [hop.queued_ms, hop.working_ms, hop.waiting_ms].map((spent) => (spent ? span(spent) : "–"));
    return [message.id, h("div.hop", indent, name), badge(state), attempts.at(-1)?.agent, attempts.length, attempts.at(-1)?.last_ack, ...times, bar(hop, millis(began), whole)];
  });
  const legend = STAGES.map((stage) => h("span.legend", { "data-stage": stage }, stage));
  return [
    heading(`Trace ${trace_id}`, button("Download as a corpus", () => download(trace_id))),
    h("p.hint", `${truncated ? "The first " : ""}${counted(hops.length, "message")} over ${span(whole)}, from `, time(began), legend),
    h("section.card.timeline", table(["Message", "State", "Agent", "#Attempts", "Last ACK", "#Queued", "#Working", "#Waiting", "Timeline"], rows)),
  ];
}
