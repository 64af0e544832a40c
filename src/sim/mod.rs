//! The real engine on a simulated disk and clock.

mod disk;
mod rig;
#[cfg(test)]
mod script;
#[cfg(test)]
mod stories;
