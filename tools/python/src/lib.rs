//! The native half of the Python package. It decides nothing: JSON text goes in, and comes back out.
//!
//! No thread of the bus waits for the interpreter, so a handler that blocks Python stops no heartbeat.

mod bus;
mod pending;
mod port;
mod replay;
mod task;
mod team;

/// Messages are made on one thread and freed on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        bus::Bus, pending::Pending, pending::Refusal, port::Port, replay::case_ids, replay::replay,
        task::Task, team::Job, team::Team,
    };

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
        py.detach(|| tapebus::cli::main(arguments, launcher))
    }

    #[pyfunction]
    fn estimate_tokens(text: &str) -> usize {
        tapebus::chat::estimate_tokens(text)
    }
}
