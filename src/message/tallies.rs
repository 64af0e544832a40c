//! Counts attempts in tables of bounded size, and makes [`Stats`] of them.

use std::time::Duration;

use foldhash::HashMap;

use super::{AttemptOutcome, Flow, Performance, Stats, Target, TargetKind, Usage};

/// Past this many agents, or targets of one type, further ones are counted together.
const MOST_NAMES: usize = 200;
const OTHERS: &str = "(others)";
/// Latencies are counted in buckets an eighth of a doubling wide, so a percentile is within 7%.
const STEPS_LOG: u32 = 3;

#[derive(Default)]
pub(crate) struct Tallies {
    by_kind: [HashMap<String, Tally>; 3],
}

#[derive(Default)]
struct Tally {
    done: u64,
    failed: u64,
    unavailable: u64,
    time: Duration,
    buckets: Vec<u64>,
    usage: Usage,
    /// By sender, with an empty name for those that are no agents.
    senders: HashMap<String, u64>,
}

const KINDS: [TargetKind; 3] = [TargetKind::Agent, TargetKind::Capability, TargetKind::Role];

/// Names come from users, and a table of them must not grow without end.
fn bounded<'a, T: Default>(table: &'a mut HashMap<String, T>, name: &str) -> &'a mut T {
    if table.contains_key(name) {
        return table.get_mut(name).expect("it was just found");
    }
    table.entry(if table.len() < MOST_NAMES { name } else { OTHERS }.into()).or_default()
}

fn bucket(micros: u64) -> usize {
    let shift = micros.max(1).ilog2().saturating_sub(STEPS_LOG);
    ((shift << STEPS_LOG) as u64 + (micros >> shift)) as usize
}

/// The least that a bucket holds.
fn floor(bucket: usize) -> u64 {
    let shift = (bucket >> STEPS_LOG).saturating_sub(1);
    ((bucket - (shift << STEPS_LOG)) as u64) << shift
}

impl Tallies {
    fn each(&mut self, agent: &str, target: &Target, change: impl Fn(&mut Tally)) {
        change(bounded(&mut self.by_kind[0], agent));
        if let Some(kind @ 1..) = KINDS.iter().position(|kind| *kind == target.kind) {
            change(bounded(&mut self.by_kind[kind], &target.name));
        }
    }

    /// An attempt that was parked, released or cancelled says nothing of how its agent does.
    pub fn observe(
        &mut self,
        sender: Option<&str>,
        agent: &str,
        target: &Target,
        outcome: AttemptOutcome,
        time: Duration,
    ) {
        use AttemptOutcome::{Crashed, Done, Failed, Timeout, Unavailable};
        *bounded(&mut bounded(&mut self.by_kind[0], agent).senders, sender.unwrap_or_default()) +=
            1;
        let place = bucket(time.as_micros().min(1 << 50) as u64);
        self.each(agent, target, |tally| {
            *match outcome {
                Done => &mut tally.done,
                Failed | Timeout | Crashed => &mut tally.failed,
                Unavailable => &mut tally.unavailable,
                _ => return,
            } += 1;
            tally.time = tally.time.saturating_add(time);
            tally.buckets.resize(tally.buckets.len().max(place + 1), 0);
            tally.buckets[place] += 1;
        });
    }

    pub fn spend(&mut self, agent: &str, target: &Target, usage: Usage) {
        self.each(agent, target, |tally| tally.usage += usage);
    }

    /// What nearly all of an agent's attempts take at most, once there are enough to say.
    pub fn usual(&self, agent: &str) -> Option<Duration> {
        let tally = self.by_kind[0].get(agent).filter(|tally| tally.done >= 10)?;
        Some(Duration::from_secs_f64(tally.percentile_ms(0.99) / 1e3))
    }

    pub fn stats(&self) -> Stats {
        let of = |kind: usize| {
            let mut all: Vec<_> = self.by_kind[kind]
                .iter()
                .map(|(name, tally)| tally.performance(Target::new(KINDS[kind], name)))
                .collect();
            all.sort_by(|one, other| one.of.name.cmp(&other.of.name));
            all
        };
        let senders = self.by_kind[0].iter().flat_map(|(to, tally)| {
            tally.senders.iter().map(move |(from, attempts)| (from, to, *attempts))
        });
        let mut flows: Vec<_> = senders
            .map(|(from, to, attempts)| Flow {
                from: Some(from.clone()).filter(|from| !from.is_empty()),
                to: to.clone(),
                attempts,
            })
            .collect();
        flows.sort_by(|one, other| (&one.from, &one.to).cmp(&(&other.from, &other.to)));
        Stats { agents: of(0), targets: [of(1), of(2)].concat(), flows }
    }
}

impl Tally {
    fn attempts(&self) -> u64 {
        self.done + self.failed + self.unavailable
    }

    fn percentile_ms(&self, share: f64) -> f64 {
        let rank = (self.attempts() as f64 * share).ceil() as u64;
        let mut running = self.buckets.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        let place = running.position(|sum| sum >= rank);
        place.map_or(0.0, |place| floor(place).midpoint(floor(place + 1)) as f64 / 1e3)
    }

    fn performance(&self, of: Target) -> Performance {
        let below =
            |micros: u64| (micros as f64 / 1e6, self.buckets.iter().take(bucket(micros)).sum());
        Performance {
            of,
            done: self.done,
            failed: self.failed,
            unavailable: self.unavailable,
            success_rate: (self.attempts() > 0).then(|| self.done as f64 / self.attempts() as f64),
            p50_ms: self.percentile_ms(0.5),
            p90_ms: self.percentile_ms(0.9),
            p99_ms: self.percentile_ms(0.99),
            seconds: self.time.as_secs_f64(),
            histogram: (10..=30).step_by(2).map(|power| below(1 << power)).collect(),
            usage: self.usage,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_seven_percent_and_names_are_bounded() {
        let mut tallies = Tallies::default();
        for millis in 1..=1000 {
            let target = Target::capability(millis.to_string());
            tallies.observe(
                None,
                "w",
                &target,
                AttemptOutcome::Done,
                Duration::from_millis(millis),
            );
        }
        let Stats { agents, targets, .. } = tallies.stats();
        for (found, exact) in
            [(agents[0].p50_ms, 500.0), (agents[0].p90_ms, 900.0), (agents[0].p99_ms, 990.0)]
        {
            assert!((found / exact - 1.0).abs() < 0.07, "{found} for {exact}");
        }
        assert_eq!(agents[0].histogram[3], (0.065536, 65));
        assert_eq!((targets.len(), targets[0].done), (201, 800));
    }
}
