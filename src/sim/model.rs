//! What callers have been promised, kept from their side alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::stepper::is_steppers;
use super::switches::Switches;
use crate::message::{Counts, Json, LeaseId, Message, Report, Seq, State, TargetKind};

/// The one scope that runs use.
pub(super) const SCOPE: &str = "scope";
pub(super) const CONVERSATIONS: [&str; 2] = ["left", "right"];

pub(super) type Checked<T = ()> = Result<T, String>;

macro_rules! require {
    ($holds:expr, $($problem:tt)*) => {
        if !$holds {
            return Err(format!($($problem)*));
        }
    };
}
pub(super) use require;

/// The bus does not record a step of the wall clock this small, so a later restart counts it as time.
const UNNOTED_JUMP: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(super) struct Model {
    messages: BTreeMap<String, Promise>,
    leases: BTreeSet<LeaseId>,
    /// The ids that the bus has shown, by `seq`.
    seqs: BTreeMap<Seq, String>,
    /// All up to here was shown before the last crash, so anything new must come later.
    old_seqs: Seq,
    /// The additions that each conversation is known to hold.
    turns: BTreeMap<String, Vec<String>>,
    /// Cancellations that may still be under way, and so may reach descendants yet to be sent.
    cancelling: Vec<String>,
    /// The most time that can have passed on the bus.
    pub age: Duration,
    pub retention: Duration,
    pub removed: u64,
    pub switches: Switches,
    /// The age at which each switch that can lapse was last renewed.
    pub renewed: BTreeMap<String, Duration>,
    /// How long that takes, at least.
    pub lapses_after: Duration,
}

#[derive(Clone)]
struct Promise {
    message: Message,
    /// Whether the bus has confirmed or shown it.
    is_stored: bool,
    /// Every completion that was sent, by its result.
    completions: BTreeMap<String, Completion>,
    /// The result that the bus has confirmed or shown.
    result: Option<String>,
    /// When something was first sent that could have finished it.
    may_be_finished_since: Option<Duration>,
    may_be_cancelled: bool,
    may_be_erased: bool,
}

impl Promise {
    /// Whether the bus makes copies of it, and ends it.
    fn is_original(&self) -> bool {
        self.message.target.kind.fans_out() && self.message.parent_id.is_none()
    }
}

#[derive(Clone)]
pub(super) struct Completion {
    pub follow_ups: Vec<Message>,
    /// The conversation that it adds its result to.
    pub adds_to: Option<String>,
}

/// All that a bus holds.
pub(super) struct Shown {
    pub reports: Vec<Report>,
    pub counts: Counts,
    pub contexts: BTreeMap<String, Vec<Json>>,
    pub switches: BTreeMap<String, String>,
}

/// Descendants' ids start with their ancestor's. A copy's id is the bus's, but its parent's does.
fn is_reached(message: &Message, cancelled: &str) -> bool {
    let mut ids = message.parent_id.iter().chain([&message.id]);
    ids.any(|id| id.starts_with(cancelled)) || message.scope_id.as_deref() == Some(cancelled)
}

impl Model {
    /// Nobody sends a copy, so it is promised only once it is seen.
    fn adopt_if_copy(&mut self, message: &Message) -> Checked {
        let original = message.parent_id.as_ref().and_then(|id| self.messages.get(id));
        let Some(original) = original
            .filter(|original| original.is_original() && !self.messages.contains_key(&message.id))
        else {
            return Ok(());
        };
        require!(
            original.message.payload == message.payload,
            "a copy of {} has another payload",
            original.message.id
        );
        let since = original.may_be_finished_since.filter(|_| original.may_be_cancelled);
        let copy = Promise {
            message: message.clone(),
            completions: BTreeMap::new(),
            result: None,
            may_be_finished_since: since,
            ..original.clone()
        };
        self.messages.insert(message.id.clone(), copy);
        Ok(())
    }

    fn may_have_lapsed(&self, switch: &str) -> bool {
        self.renewed.get(switch).is_some_and(|renewed| self.age >= *renewed + self.lapses_after)
    }

    pub fn any_id(&self, random: &mut fastrand::Rng) -> Option<&Message> {
        let stored: Vec<&Promise> = self
            .messages
            .values()
            .filter(|promise| promise.is_stored && !self.may_be_gone(promise))
            .collect();
        random.choice(stored).map(|promise| &promise.message)
    }

    pub fn sent(&mut self, message: &Message) {
        let may_be_cancelled = self.cancelling.iter().any(|what| is_reached(message, what));
        self.messages.entry(message.id.clone()).or_insert_with(|| Promise {
            message: message.clone(),
            is_stored: false,
            completions: BTreeMap::new(),
            result: None,
            may_be_finished_since: (may_be_cancelled || message.target.kind.fans_out())
                .then_some(self.age),
            may_be_cancelled,
            may_be_erased: false,
        });
    }

    pub fn sent_completion(&mut self, id: &str, result: &Json, completion: Completion) {
        completion.follow_ups.iter().for_each(|message| self.sent(message));
        if let Some(promise) = self.messages.get_mut(id) {
            promise.completions.insert(result.to_string(), completion);
            promise.may_be_finished_since.get_or_insert(self.age);
        }
    }

    /// `id` is a message's, or [`SCOPE`].
    pub fn sent_cancel(&mut self, id: &str, erases: bool) {
        self.cancelling.push(id.into());
        for (held, promise) in
            self.messages.iter_mut().filter(|(_, promise)| is_reached(&promise.message, id))
        {
            promise.may_be_cancelled = true;
            promise.may_be_erased |= erases && held == id;
            promise.may_be_finished_since.get_or_insert(self.age);
        }
    }

    pub fn stored(&mut self, id: &str, seq: Seq) -> Checked {
        let Some(promise) = self.messages.get_mut(id) else {
            return Err(format!("{id} is on the bus, but was never sent or was gone"));
        };
        promise.is_stored = true;
        let is_new = !self.seqs.contains_key(&seq);
        require!(
            !is_new || seq > self.old_seqs,
            "{id} has seq {seq}, but the bus had already reached {}",
            self.old_seqs
        );
        let holder = self.seqs.entry(seq).or_insert_with(|| id.into());
        require!(holder == id, "{id} and {holder} both have seq {seq}");
        Ok(())
    }

    pub fn completed(&mut self, id: &str, result: &Json) -> Checked {
        let Some(promise) = self.messages.get_mut(id).filter(|promise| !promise.is_original())
        else {
            return Ok(());
        };
        let Some(completion) = promise.completions.get(result.as_str()).cloned() else {
            return Err(format!("{id} has the result {result}, which nobody sent"));
        };
        if let Some(first) = promise.result.replace(result.to_string()) {
            require!(
                first == result.as_str(),
                "{id} was completed with {first}, and then with {result}"
            );
            return Ok(());
        }
        for follow_up in completion.follow_ups {
            self.messages.entry(follow_up.id).and_modify(|promise| promise.is_stored = true);
        }
        completion.adds_to.into_iter().for_each(|conversation| {
            self.turns.entry(conversation).or_default().push(result.to_string())
        });
        Ok(())
    }

    pub fn delivered(&mut self, lease: LeaseId, message: &Message) -> Checked {
        self.adopt_if_copy(message)?;
        self.stored(&message.id, lease.seq())?;
        require!(
            message.outcomes.len() == message.after.len(),
            "{} was delivered before all in its `after` had ended",
            message.id
        );
        for outcome in &message.outcomes {
            outcome.result.iter().try_for_each(|result| self.completed(&outcome.id, result))?;
        }
        let promise = &self.messages[&message.id];
        require!(self.leases.insert(lease), "lease {lease} was given out twice");
        require!(
            promise.result.is_none(),
            "{} was delivered after its completion was confirmed",
            message.id
        );
        require!(
            promise.message.payload == message.payload,
            "{} was delivered with another payload",
            message.id
        );
        Ok(())
    }

    fn may_be_gone(&self, promise: &Promise) -> bool {
        promise.may_be_erased
            || promise
                .may_be_finished_since
                .is_some_and(|since| self.age + UNNOTED_JUMP >= since + self.retention)
    }

    /// Holds all that a bus shows to what was promised. What it shows is then a promise too.
    pub fn check(&mut self, Shown { reports, counts, contexts, switches }: &Shown) -> Checked {
        let mut checked = self.switches.clone();
        checked.check(switches, |switch| self.may_have_lapsed(switch))?;
        self.switches = checked;
        let mut shown = BTreeMap::new();
        for report in reports.iter().filter(|report| !is_steppers(&report.message)) {
            let Message { id, seq, payload, .. } = &report.message;
            self.adopt_if_copy(&report.message)?;
            self.stored(id, seq.unwrap_or_default())?;
            require!(shown.insert(id, report).is_none(), "{id} is on the bus twice");
            require!(self.messages[id].message.payload == *payload, "{id} has another payload");
            report.result.iter().try_for_each(|result| self.completed(id, result))?;
        }
        let count = |states: &[State]| {
            let counted = reports.iter().filter(|report| {
                !report.is_step || matches!(report.state, State::Done | State::Cancelled)
            });
            counted.filter(|report| states.contains(&report.state)).count() as u64
        };
        let in_flight = count(&[State::Delivered, State::Received, State::Accepted]);
        let [queued, retrying, parked, done, dead, cancelled] = [
            State::Queued,
            State::Retrying,
            State::Parked,
            State::Done,
            State::Dead,
            State::Cancelled,
        ]
        .map(|state| count(&[state]));
        let listed = Counts { queued, in_flight, retrying, parked, done, dead, cancelled };
        require!(listed == *counts, "status says {counts:?}, but the messages are {listed:?}");

        for (id, promise) in &self.messages {
            let Some(report) = shown.get(id) else {
                require!(
                    !promise.is_stored || self.may_be_gone(promise),
                    "{id} was confirmed, and is lost"
                );
                continue;
            };
            require!(
                promise.result.is_none() || report.state == State::Done,
                "{id} was confirmed done, and is {}",
                report.state
            );
            let is_abandoned = promise.message.target.kind == TargetKind::Topic
                && self.may_have_lapsed("subscription");
            require!(
                report.state != State::Cancelled || promise.may_be_cancelled || is_abandoned,
                "{id} is cancelled, though nobody asked"
            );
            if let Some(result) = report
                .result
                .as_ref()
                .filter(|_| promise.is_original() && !self.may_be_gone(promise))
            {
                let copies = reports
                    .iter()
                    .filter(|copy| copy.message.parent_id.as_ref() == Some(id))
                    .count()
                    .to_string();
                let made = result.member("copies").map_or("2".into(), |count| count.to_string());
                require!(copies == made, "{id} made {made} copies, and there are {copies}");
            }
            for (result, completion) in promise
                .completions
                .iter()
                .filter(|(result, _)| promise.result.as_ref() != Some(result))
            {
                let has_follow_up =
                    completion.follow_ups.iter().any(|follow_up| shown.contains_key(&follow_up.id));
                let turns =
                    completion.adds_to.as_ref().and_then(|conversation| contexts.get(conversation));
                let has_turn =
                    turns.is_some_and(|turns| turns.iter().any(|turn| turn.as_str() == result));
                require!(
                    !has_follow_up && !has_turn,
                    "part of completion {result} of {id} is stored without the rest"
                );
            }
        }
        for (conversation, turns) in &self.turns {
            for turn in turns {
                let copies =
                    contexts[conversation].iter().filter(|held| held.as_str() == turn).count();
                require!(
                    copies == 1,
                    "conversation {conversation} holds the confirmed addition {turn} {copies} times"
                );
            }
        }
        self.removed += self
            .messages
            .iter()
            .filter(|(id, promise)| promise.is_stored && !shown.contains_key(id))
            .count() as u64;
        self.messages.retain(|id, _| shown.contains_key(id));
        for (_, promise) in
            self.messages.iter_mut().filter(|(id, _)| shown[id].state == State::Cancelled)
        {
            promise.may_be_cancelled = true;
            promise.may_be_finished_since.get_or_insert(Duration::ZERO);
        }
        self.cancelling.clear();
        self.old_seqs = self.seqs.last_key_value().map_or(Seq::MIN, |(seq, _)| *seq);
        Ok(())
    }
}
