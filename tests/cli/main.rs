//! The `tapebus` command, run as users run it.

mod commands;
mod corpora;
mod fixture;
mod input;
mod kills;
mod replay;
mod sandbox;
mod server;
mod team;
mod upkeep;
mod watching;
mod work;
