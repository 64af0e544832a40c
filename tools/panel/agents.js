// Agents, who waits on whom, and how each has done.

import { get } from "./api.js";
import { h } from "./dom.js";
import { badge, card, controls, empty, excerpt, heading, listing, named, number, span, table } from "./parts.js";

function team(status, stats, profiles) {
  const rows = profiles.map(({ registration: { agent_id: name, capabilities = [], roles = [] }, lifecycle }) => {
    const agent = status.agents.find((agent) => agent.agent_id === name);
    const awaited = status.running.filter((attempt) => attempt.agent === name).flatMap((attempt) => attempt.waiting_on);
    return [
      name,
      listing({ agent: name }, name),
      [badge(lifecycle), agent?.missed_heartbeats > 0 && h("span.bad", ` missed ${agent.missed_heartbeats}`)],
      agent ? `${agent.load} of ${agent.max_concurrency}` : "–",
      [...capabilities, ...roles].join(", "),
      stats.flows.filter((flow) => flow.from === name).map((flow) => flow.to).join(", "),
      [...new Set(awaited.map((target) => target.name))].join(", "),
      agent?.state != null && excerpt(agent.state),
      controls(status, { type: "agent", name }),
    ];
  });
  if (!rows.length) return empty("No agent has connected. Start one with ", h("code", "tapebus work --agent NAME -- COMMAND"), ".");
  return table(["Agent", "State", "#Load", "Offers", "Sends to", "Waits on", "Reports", ""], rows);
}

function records(status, stats) {
  const rows = [...stats.agents, ...stats.targets].map(({ of, done, failed, unavailable, success_rate, p50_ms, p90_ms, p99_ms, usage }) => [
    named(of),
    named(of),
    number(done),
    number(failed + unavailable),
    success_rate == null ? "–" : h(success_rate < 0.9 ? "span.bad" : "span", `${(100 * success_rate).toFixed(1)}%`),
    ...[p50_ms, p90_ms, p99_ms].map(span),
    number(usage.input_tokens),
    number(usage.output_tokens),
    of.type !== "agent" && controls(status, of),
  ]);
  if (!rows.length) return empty("No attempt has ended since the bus opened.");
  return table(["Of", "#Done", "#Failed", "#Success", "#p50", "#p90", "#p99", "#Tokens in", "#Tokens out", ""], rows);
}

export async function agents({ status }) {
  const [stats, profiles] = await Promise.all([get("v1/stats"), get("v1/agents")]);
  return [heading("Agents"), card("The team", team(status, stats, profiles)), card("Attempts since the bus opened", records(status, stats))];
}
