//! Drives a replay: the throwaway bus, the agents, and the cases in their order.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::player::{Player, Plays};
use super::shelf::{Case, Shelf};
use super::tape::{Options, Played, Tape};
use crate::agent::Until;
use crate::bus::Bus;
use crate::message::{Error, Registration, Result, Settings};
use crate::session::ChildAgent;

/// How many cases wait behind a slow one for each that may run, so that results keep their order.
const WINDOW: usize = 8;
/// The cases that a case leads to need slots beside its own.
const SPARE_SLOTS: u32 = 1024;

pub(super) struct Session {
    pub shelves: Vec<Arc<Shelf>>,
    pub players: Vec<(String, Player)>,
    pub options: Options,
    pub concurrency: u32,
    pub runs: u32,
}

/// It keeps next to nothing, and the corpus may come from a bus with higher limits than the defaults.
fn throwaway(settings: &mut Settings) {
    settings.lift_limits();
    (settings.max_log_bytes, settings.checkpoint_bytes) = (Some(16 << 20), 2 << 20);
    (settings.ids_per_generation, settings.index_cache_bytes) = (20_000, 2 << 20);
}

impl Session {
    /// Gives `take` each case's runs, each run with the cases that it led to.
    pub async fn play(self, mut take: impl FnMut(Vec<Vec<Played>>) -> Result<()>) -> Result<()> {
        let Self { shelves, players, options, concurrency, runs } = self;
        let scratch = tempfile::Builder::new().prefix("tapebus-replay-").tempdir();
        let scratch = scratch.map_err(|error| Error::io("make a scratch directory", error))?;
        let bus = Bus::builder(scratch.path()).session(false).configure(throwaway).open().await?;
        let mut registration =
            Registration::default().concurrency(concurrency.saturating_add(SPARE_SLOTS));
        (registration.max_retries, registration.ttl_seconds) =
            (Some(0), Some(options.timeout.as_secs_f64()));

        let (tape, (until, finish)) = (Tape::new(bus.clone(), options), Until::CLOSED.or_asked());
        let agents = try_join_all(players.into_iter().map(|(agent_id, player)| {
            let registration = Registration { agent_id, ..registration.clone() };
            work(player, registration, bus.intercepted(Arc::new(tape.clone())), until.clone())
        }));
        let turns = Turns { tape, places: Semaphore::new(concurrency as usize), concurrency };
        let cases = shelves.into_iter().flat_map(cases_of);
        let play = |case: Result<Arc<Case>>| async {
            let case = case?;
            try_join_all((0..runs).map(|_| turns.play(case.clone()))).await
        };
        let played = stream::iter(cases).map(play).buffered(WINDOW * concurrency as usize);
        let playing = played.try_for_each(|runs| std::future::ready(take(runs)));
        let mut agents = std::pin::pin!(agents);
        tokio::select! {
            played = playing => played?,
            ended = &mut agents => return ended.and(Err(Error::Invalid("the agent stopped before its last case".into()))),
        }
        finish.ask();
        agents.await?;
        bus.close().await
    }
}

fn cases_of(shelf: Arc<Shelf>) -> impl Iterator<Item = Result<Arc<Case>>> {
    (0..shelf.roots.len()).map(move |at| shelf.case(shelf.roots[at]))
}

async fn work(
    Player(plays): Player,
    registration: Registration,
    bus: Bus,
    until: Until,
) -> Result<()> {
    match plays {
        Plays::Agent(agent) => agent.registered_as(registration).run_until(bus, until).await,
        Plays::Program(program) => {
            ChildAgent::new(registration, program).impatient().run_until(bus, until).await
        }
        Plays::Exec(program) => ChildAgent::new(registration, program).exec_until(bus, until).await,
    }
}

struct Turns {
    tape: Tape,
    places: Semaphore,
    concurrency: u32,
}

impl Turns {
    /// A case that times out among others may only have been stuck behind one, so it runs again alone.
    async fn play(&self, case: Arc<Case>) -> Result<Vec<Played>> {
        let place = self.places.acquire().await;
        let family = self.tape.play(case.clone()).await?;
        drop(place);
        let has_timed_out = |played: &Played| {
            !played.differences.is_empty()
                && played.outcome.as_ref().is_err_and(|fault| fault.code == "timeout")
        };
        if self.concurrency == 1 || !family.iter().any(has_timed_out) {
            return Ok(family);
        }
        let _all = self.places.acquire_many(self.concurrency).await;
        self.tape.play(case).await
    }
}

/// Each case's runs, in the order that the cases first ran.
pub(super) fn by_case(runs: &[Vec<Played>]) -> Vec<Vec<&Played>> {
    let (mut places, mut cases) = (BTreeMap::new(), Vec::<Vec<&Played>>::new());
    for played in runs.iter().flatten() {
        let place = *places.entry(played.take.case.line).or_insert(cases.len());
        cases.resize_with(cases.len().max(place + 1), Vec::new);
        cases[place].push(played);
    }
    cases
}
