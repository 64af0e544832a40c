//! The `tapebus` binary. The Python package runs the same command.

use std::process::ExitCode;

/// Messages are made on one thread and freed on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::io::Result<ExitCode> {
    let launcher = vec![std::env::current_exe()?.into()];
    Ok(tapebus::cli::main(std::env::args_os().skip(1), launcher).into())
}
