//! The bus's status and statistics, for Prometheus. No label holds a message's id or content.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::bus::Bus;
use crate::message::{AgentStatus, Performance, Queue, Result, Stats, Status, Target};

pub(super) const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Agents may be named at random, and each name is a series.
const MOST_AGENTS: usize = 200;

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Scrape(Status, Stats);

pub(super) async fn scrape(bus: &Bus) -> Result<String> {
    let (mut registry, mut out) = (Registry::with_prefix("tapebus"), String::new());
    registry.register_collector(Box::new(Scrape(bus.status().await?, bus.stats().await?)));
    text::encode(&mut out, &registry).expect("a string takes all that is written to it");
    Ok(out)
}

fn labels(target: &Target, more: &[(&'static str, &str)]) -> Labels {
    let own = [("kind", target.kind.to_string()), ("name", target.name.clone())];
    own.into_iter().chain(more.iter().map(|(name, value)| (*name, value.to_string()))).collect()
}

fn gauges(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    series
        .into_iter()
        .try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}

impl Scrape {
    fn records(&self) -> impl Iterator<Item = &Performance> {
        self.1.agents.iter().chain(&self.1.targets)
    }

    fn present(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let status = &self.0;
        let states = status
            .messages
            .by_name()
            .map(|(state, count)| (vec![("state", state.into())], count as f64));
        gauges(out, "messages", "The messages held, by state.", states)?;
        gauges(
            out,
            "problems",
            "The problems that `status` names.",
            [(vec![], status.problems.len() as f64)],
        )?;
        gauges(out, "agents", "The agents online.", [(vec![], status.agents.len() as f64)])?;

        let queues = |value: fn(&Queue) -> f64| {
            let own = status.queues.iter().filter(|queue| queue.target.namespace.is_none());
            own.map(move |queue| (labels(&queue.target, &[]), value(queue)))
        };
        gauges(
            out,
            "queue_depth",
            "The messages that are ready and wait for an agent.",
            queues(|queue| queue.waiting as f64),
        )?;
        gauges(
            out,
            "queue_wait_seconds",
            "How long the first of them has waited.",
            queues(|queue| queue.waited_seconds),
        )?;
        gauges(
            out,
            "queue_agents",
            "The agents online that offer the target.",
            queues(|queue| queue.agents as f64),
        )?;

        let agents = |value: fn(&AgentStatus) -> u32| {
            let shown = status.agents.iter().take(MOST_AGENTS);
            shown.map(move |agent| (vec![("name", agent.agent_id.clone())], value(agent).into()))
        };
        gauges(out, "agent_load", "The messages that an agent holds.", agents(|agent| agent.load))?;
        gauges(out, "agent_slots", "How many it may hold.", agents(|agent| agent.max_concurrency))?;
        gauges(
            out,
            "agent_missed_heartbeats",
            "The heartbeats that it has missed in a row.",
            agents(|agent| agent.missed_heartbeats),
        )
    }

    fn counters<const N: usize>(
        &self,
        out: &mut DescriptorEncoder,
        (name, label, help): (&str, &'static str, &str),
        counts: fn(&Performance) -> [(&'static str, u64); N],
    ) -> fmt::Result {
        let mut family = out.encode_descriptor(name, help, None, MetricType::Counter)?;
        for record in self.records() {
            for (which, count) in counts(record) {
                let labels = labels(&record.of, &[(label, which)]);
                family
                    .encode_family(&labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
            }
        }
        Ok(())
    }

    fn latencies(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let help = "The time from delivery to the end of an attempt.";
        let mut family =
            out.encode_descriptor("attempt_seconds", help, None, MetricType::Histogram)?;
        for record in self.records() {
            let (count, mut counted) = (record.done + record.failed + record.unavailable, 0);
            // The encoder adds the buckets up again.
            let buckets = record.histogram.iter().copied().chain([(f64::INFINITY, count)]);
            let buckets: Vec<_> = buckets
                .map(|(bound, below)| (bound, below - std::mem::replace(&mut counted, below)))
                .collect();
            family.encode_family(&labels(&record.of, &[]))?.encode_histogram::<NoLabelSet>(
                record.seconds,
                count,
                &buckets,
                None,
            )?;
        }
        Ok(())
    }
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.present(&mut out)?;
        self.counters(
            &mut out,
            ("attempts", "outcome", "The attempts that have ended."),
            |record| {
                [
                    ("done", record.done),
                    ("failed", record.failed),
                    ("unavailable", record.unavailable),
                ]
            },
        )?;
        self.counters(&mut out, ("tokens", "direction", "The tokens of model calls."), |record| {
            [("input", record.usage.input_tokens), ("output", record.usage.output_tokens)]
        })?;
        self.latencies(&mut out)
    }
}
