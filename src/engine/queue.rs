//! How inputs reach the engine's thread.
//!
//! They cross in batches, as a swap of two vectors, because each cache line that two cores share
//! costs as much as a tenth of a command.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub(super) struct Queue<T> {
    state: Mutex<State<T>>,
    stirred: Condvar,
}

struct State<T> {
    items: VecDeque<T>,
    /// How many items the taker waits for. Zero while it is not waiting.
    wanted: usize,
    is_woken: bool,
    is_closed: bool,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let state = State { items: VecDeque::new(), wanted: 0, is_woken: false, is_closed: false };
        Self { state: Mutex::new(state), stirred: Condvar::new() }
    }

    pub fn len(&self) -> usize {
        self.state.lock().items.len()
    }

    /// Once the queue is closed, this drops the item.
    pub fn push(&self, item: T) {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.items.push_back(item);
            let is_enough = state.items.len() == state.wanted;
            drop(state);
            if is_enough {
                self.stirred.notify_one();
            }
        }
    }

    /// Ends the taker's wait, or its next one.
    pub fn wake(&self) {
        self.state.lock().is_woken = true;
        self.stirred.notify_one();
    }

    /// Waits for `wanted` items, for `patience` or for ever. Then moves all to `taken`, which is empty.
    pub fn take(&self, taken: &mut VecDeque<T>, wanted: usize, patience: Option<Duration>) {
        let mut state = self.state.lock();
        if state.items.len() < wanted && !state.is_woken && patience != Some(Duration::ZERO) {
            state.wanted = wanted;
            match patience {
                Some(patience) => drop(self.stirred.wait_for(&mut state, patience)),
                None => self.stirred.wait(&mut state),
            }
        }
        (state.wanted, state.is_woken) = (0, false);
        std::mem::swap(&mut state.items, taken);
    }

    /// Returns the items that nobody took.
    pub fn close(&self) -> VecDeque<T> {
        let mut state = self.state.lock();
        state.is_closed = true;
        std::mem::take(&mut state.items)
    }
}
