use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Bridge, Capability, Error, Limit, Result, from_toml};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A completion is one frame, which recovery reads whole.
const MOST_COMPLETION_BYTES: u64 = 256 * MIB;
/// Common JSON parsers stop at 128, and a frame adds a few levels.
const MOST_NESTING: u64 = 120;
const MOST_NAME_BYTES: u64 = KIB;

/// Every number that the bus goes by. The keys of `tapebus.toml` are these fields' names.
///
/// No setting weakens durability.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The largest payload, result or context change. `meta` and `tags` together get as much again.
    pub max_payload_bytes: u64,
    /// The most that a result, its follow-up messages and its context change hold together.
    pub max_completion_bytes: u64,
    /// The deepest nesting of arrays and objects.
    pub max_nesting: u64,
    /// The longest name or id.
    pub max_name_bytes: u64,
    /// The most tags on a message.
    pub max_tags: u64,
    /// The most items in each of a message's lists: targets, `after`, attachments and `access_scope`.
    pub max_list_length: u64,
    /// The largest artifact.
    pub max_artifact_bytes: u64,
    /// Past this many unfinished messages, new work gets `busy`. The last tenth is kept for senders
    /// that have less than a hundredth waiting.
    pub max_unfinished: u64,
    /// A message more than this many generations below its oldest ancestor is dead on arrival.
    pub max_hops: u32,
    /// Lower limits on unfinished messages, for single targets.
    #[serde(skip_serializing)]
    pub limits: Vec<Limit>,

    /// The priority of a message that sets none.
    pub priority: u8,
    /// Waiting this long is worth one level of priority.
    #[serde(with = "humantime_serde")]
    pub priority_aging: Duration,
    /// Time for one attempt, where neither message nor agent sets it.
    #[serde(with = "humantime_serde")]
    pub ttl: Duration,
    /// Attempts after the first, where neither message nor agent sets it.
    pub max_retries: u32,
    /// The wait before the first retry. It doubles each time, and varies by a fifth.
    #[serde(with = "humantime_serde")]
    pub retry_backoff: Duration,
    /// The longest wait before a retry.
    #[serde(with = "humantime_serde")]
    pub max_retry_backoff: Duration,
    /// How long `unavailable` failures cost a message no attempt.
    #[serde(with = "humantime_serde")]
    pub outage_grace: Duration,
    /// This many `unavailable` failures in a row hold an agent's work.
    pub outage_threshold: u32,
    /// How long a request waits, unless it says otherwise.
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    /// A retry's new tool call waits this long for the handler to repeat its earlier calls to that
    /// tool. If it does not, the message is dead as `diverged`.
    #[serde(with = "humantime_serde")]
    pub divergence_wait: Duration,
    /// The most messages that an agent holds, unless it says otherwise.
    pub max_concurrency: u32,
    /// `status` names a handler that gives no sign of progress for this long. It does so sooner once
    /// half of the attempt's time is gone, or ten times what its agent usually takes.
    #[serde(with = "humantime_serde")]
    pub quiet_warning: Duration,
    /// How many ancestors a dead letter shows.
    pub call_chain_length: u64,
    /// How often a remote agent must send a heartbeat.
    #[serde(with = "humantime_serde")]
    pub heartbeat_interval: Duration,
    /// This many missed heartbeats take an agent offline.
    pub missed_heartbeats: u32,
    /// How long a message waits for the agent that last served its conversation.
    #[serde(with = "humantime_serde")]
    pub sticky_wait: Duration,
    /// Whether an agent's load is weighted by its measured latency and success.
    pub weighted_routing: bool,
    /// The capability dictionary. If it has entries, no other capability is accepted.
    #[serde(skip_serializing)]
    pub capabilities: BTreeMap<String, Capability>,
    /// The only ways from one namespace into another.
    #[serde(skip_serializing)]
    pub bridges: Vec<Bridge>,

    /// How long finished work is kept, at least.
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
    /// If the log grows past this, the oldest finished work goes before its time.
    pub max_log_bytes: Option<u64>,
    /// The size of a small log's segments.
    pub min_segment_bytes: u64,
    /// The size that segments grow to.
    pub max_segment_bytes: u64,
    /// The least log space held back, so that work in progress can finish on a full disk.
    pub reserve_bytes: u64,
    /// Once commits are this large, new segments are only reserved, and not written with zeros first.
    pub large_group_bytes: u64,
    /// Memory for the newest part of the log.
    pub log_cache_bytes: u64,
    /// Memory for index pages.
    pub index_cache_bytes: u64,
    /// The index is brought up to date after this much log, which bounds the work of opening.
    pub checkpoint_bytes: u64,
    /// How many finished ids are held in memory before they are sorted onto disk.
    pub ids_per_generation: u64,
    /// The silence after which the last write is marked as synced.
    #[serde(with = "humantime_serde")]
    pub marker_delay: Duration,

    /// The most connections that a server holds. Further ones wait to be accepted.
    pub max_connections: u32,
    /// A connection that neither sends nor reads for this long is closed.
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    /// The most that waits for a session that reads slowly, before it is closed. A remote agent
    /// holds at most half as much in messages, and all request bodies together take at most as much.
    pub max_session_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_payload_bytes: 8 * MIB,
            max_completion_bytes: 32 * MIB,
            max_nesting: 100,
            max_name_bytes: 256,
            max_tags: 64,
            max_list_length: 1024,
            max_artifact_bytes: 1024 * MIB,
            max_unfinished: 1_000_000,
            max_hops: 1000,
            limits: Vec::new(),
            priority: 5,
            priority_aging: Duration::from_secs(60),
            ttl: Duration::from_secs(300),
            max_retries: 3,
            retry_backoff: Duration::from_secs(1),
            max_retry_backoff: Duration::from_secs(60),
            outage_grace: Duration::from_secs(24 * 3600),
            outage_threshold: 3,
            request_timeout: Duration::from_secs(600),
            divergence_wait: Duration::from_secs(5),
            max_concurrency: 3,
            quiet_warning: Duration::from_secs(30),
            call_chain_length: 16,
            heartbeat_interval: Duration::from_secs(5),
            missed_heartbeats: 3,
            sticky_wait: Duration::from_secs(5),
            weighted_routing: false,
            capabilities: BTreeMap::new(),
            bridges: Vec::new(),
            retention: Duration::from_secs(7 * 24 * 3600),
            max_log_bytes: None,
            min_segment_bytes: MIB,
            max_segment_bytes: 32 * MIB,
            reserve_bytes: MIB,
            large_group_bytes: 24 * KIB,
            log_cache_bytes: 4 * MIB,
            index_cache_bytes: 16 * MIB,
            checkpoint_bytes: 16 * MIB,
            ids_per_generation: 400_000,
            marker_delay: Duration::from_millis(100),
            max_connections: 4096,
            idle_timeout: Duration::from_secs(30),
            max_session_bytes: 128 * MIB,
        }
    }
}

impl Settings {
    /// A server's, which may be newer and have more of them.
    pub(crate) fn of_any_version(json: &super::Json) -> Result<Self> {
        let known = serde_json::to_value(Self::default()).unwrap_or_default();
        super::Json::object(
            json.members().into_iter().flatten().filter(|(name, _)| known.get(name).is_some()),
        )
        .parse()
    }

    /// Reads the text of a `tapebus.toml`. Keys that it leaves out keep their defaults.
    pub fn from_toml(text: &str) -> Result<Self> {
        let settings: Self = from_toml(text)?;
        settings.check()?;
        Ok(settings)
    }

    /// The longest line or request body. Escapes and white space make one longer than what it stores.
    pub(crate) fn max_frame_bytes(&self) -> u64 {
        2 * self.max_completion_bytes
    }

    /// Raises the limits on input as far as they go.
    pub(crate) fn lift_limits(&mut self) {
        (self.max_payload_bytes, self.max_completion_bytes) =
            (MOST_COMPLETION_BYTES, MOST_COMPLETION_BYTES);
        (self.max_nesting, self.max_name_bytes, self.max_tags) =
            (MOST_NESTING, MOST_NAME_BYTES, u64::MAX);
        self.max_unfinished = u64::MAX;
    }

    pub(crate) fn check(&self) -> Result<()> {
        let any = u64::from(u32::MAX);
        for (key, value, least, most) in [
            ("max_completion_bytes", self.max_completion_bytes, KIB, MOST_COMPLETION_BYTES),
            ("max_payload_bytes", self.max_payload_bytes, 1, self.max_completion_bytes),
            ("max_nesting", self.max_nesting, 1, MOST_NESTING),
            // The ids that the bus makes have 36 bytes.
            ("max_name_bytes", self.max_name_bytes, 36, MOST_NAME_BYTES),
            ("priority", self.priority.into(), 0, 9),
            ("max_unfinished", self.max_unfinished, 1, u64::MAX),
            ("max_connections", self.max_connections.into(), 1, 1 << 20),
            ("max_session_bytes", self.max_session_bytes, MIB, 2048 * MIB),
            ("max_hops", self.max_hops.into(), 1, any),
            ("missed_heartbeats", self.missed_heartbeats.into(), 1, any),
            ("outage_threshold", self.outage_threshold.into(), 1, any),
            ("max_concurrency", self.max_concurrency.into(), 1, any),
            ("max_segment_bytes", self.max_segment_bytes, 4 * KIB, 1024 * MIB),
            ("min_segment_bytes", self.min_segment_bytes, 4 * KIB, self.max_segment_bytes),
            ("reserve_bytes", self.reserve_bytes, 4 * KIB, 1024 * 1024 * MIB),
            ("checkpoint_bytes", self.checkpoint_bytes, KIB, 1024 * MIB),
            (
                "max_log_bytes",
                self.max_log_bytes.unwrap_or(u64::MAX),
                self.min_segment_bytes,
                u64::MAX,
            ),
            ("ids_per_generation", self.ids_per_generation, 1, any),
        ] {
            if !(least..=most).contains(&value) {
                return Err(Error::Invalid(format!(
                    "{key}: expected {least} to {most}, found {value}"
                )));
            }
        }
        let spans = [
            ("priority_aging", self.priority_aging),
            ("ttl", self.ttl),
            ("retry_backoff", self.retry_backoff),
            ("max_retry_backoff", self.max_retry_backoff),
            ("heartbeat_interval", self.heartbeat_interval),
            ("idle_timeout", self.idle_timeout),
            ("retention", self.retention),
            ("request_timeout", self.request_timeout),
        ];
        match spans.iter().find(|(_, span)| span.is_zero()) {
            Some((key, _)) => Err(Error::Invalid(format!("{key}: cannot be zero"))),
            None => self.check_policy(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_the_keys_it_names() {
        let settings =
            Settings::from_toml("\u{feff}ttl = \"2m\"\r\n\r\nmax_retries = 7\r\n").unwrap();
        assert_eq!((settings.ttl.as_secs(), settings.max_retries, settings.priority), (120, 7, 5));
    }

    #[test]
    fn errors_name_the_key() {
        let error = |text| Settings::from_toml(text).unwrap_err().to_string();
        assert_eq!(
            error("priority = 1\nmax_retrys = 2"),
            "line 2: max_retrys: unknown field `max_retrys`; the nearest known one is `max_retries`"
        );
        assert!(error("ttl = 30").starts_with("line 1: ttl: invalid type: integer `30`"));
        assert_eq!(error("priority = 12"), "priority: expected 0 to 9, found 12");
        assert_eq!(error("ttl = \"0s\""), "ttl: cannot be zero");
    }
}
