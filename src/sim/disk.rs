//! A disk that loses all that the operating system is allowed to lose.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::disk::{Disk, File};
use crate::message::Result;

const SECTOR_BYTES: usize = 512;

#[derive(Clone)]
pub(crate) struct SimDisk(Arc<Mutex<State>>);

/// What happens at a planned step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    /// This step is half done, and all later ones fail until the next start.
    Halt,
    /// This one step is half done and fails.
    Error,
}

struct State {
    /// What running programs see.
    names: BTreeMap<String, Arc<Mutex<Inode>>>,
    /// What is certain to survive a power cut.
    durable_names: BTreeMap<String, Arc<Mutex<Inode>>>,
    unsynced_links: Vec<Relink>,
    random: fastrand::Rng,
    /// Steps that write, until the mishap.
    plan: Option<(u64, Mishap)>,
    is_halted: bool,
    has_failed_a_step: bool,
    /// Files opened before the last start belong to a dead process.
    run: u64,
    capacity: u64,
}

/// One atomic change to a directory.
struct Relink {
    directory: String,
    names: Vec<(String, Option<Arc<Mutex<Inode>>>)>,
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

impl Inode {
    fn sync(&mut self) {
        self.durable.resize(self.cached.len(), 0);
        for (offset, bytes) in self.unsynced.drain(..) {
            overwrite(&mut self.durable, offset, &bytes);
        }
    }

    /// Each unsynced sector reaches the disk, or does not, or is torn. The cache forgets that they
    /// are dirty either way, as Linux does after a failed sync.
    fn sync_some(&mut self, random: &mut fastrand::Rng) {
        if random.bool() {
            self.durable.resize(self.cached.len(), 0);
        }
        let chance = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        for (mut offset, bytes) in self.unsynced.drain(..) {
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let (sector, later) =
                    rest.split_at(rest.len().min(SECTOR_BYTES - offset % SECTOR_BYTES));
                let landed = match random.f64() < chance {
                    true => sector.len(),
                    false if random.u8(..8) == 0 => random.usize(..sector.len()),
                    false => 0,
                };
                overwrite(&mut self.durable, offset, &sector[..landed]);
                (offset, rest) = (offset + sector.len(), later);
            }
        }
    }
}

fn overwrite(file: &mut [u8], offset: usize, bytes: &[u8]) {
    if let Some(from) = file.get_mut(offset..) {
        let length = bytes.len().min(from.len());
        from[..length].copy_from_slice(&bytes[..length]);
    }
}

fn directory_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}

fn injected() -> io::Error {
    io::Error::other("simulated failure")
}

impl State {
    /// Counts a step that writes. False if it is the one that goes wrong.
    fn step(&mut self) -> io::Result<bool> {
        self.check()?;
        match &mut self.plan {
            Some((0, mishap)) => {
                self.is_halted = *mishap == Mishap::Halt;
                self.has_failed_a_step = !self.is_halted;
                self.plan = None;
                Ok(false)
            }
            Some((steps, _)) => {
                *steps -= 1;
                Ok(true)
            }
            None => Ok(true),
        }
    }

    fn check(&self) -> io::Result<()> {
        if self.is_halted { Err(injected()) } else { Ok(()) }
    }

    fn relink(&mut self, names: Vec<(String, Option<Arc<Mutex<Inode>>>)>) -> io::Result<()> {
        self.step()?.then_some(()).ok_or_else(injected)?;
        let relink = Relink { directory: directory_of(&names[0].0).into(), names };
        relink.apply(&mut self.names);
        self.unsynced_links.push(relink);
        Ok(())
    }

    fn inode(&self, path: &str) -> io::Result<Arc<Mutex<Inode>>> {
        self.check()?;
        self.names.get(path).cloned().ok_or(ErrorKind::NotFound.into())
    }

    fn used(&self) -> u64 {
        self.names.values().map(|inode| inode.lock().cached.len() as u64).sum()
    }
}

impl Relink {
    fn apply(&self, names: &mut BTreeMap<String, Arc<Mutex<Inode>>>) {
        for (name, inode) in &self.names {
            match inode {
                Some(inode) => names.insert(name.clone(), inode.clone()),
                None => names.remove(name),
            };
        }
    }
}

impl SimDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            unsynced_links: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            plan: None,
            is_halted: false,
            has_failed_a_step: false,
            run: 0,
            capacity: u64::MAX,
        })))
    }

    /// Has something go wrong after this many more steps that write.
    pub fn plan(&self, steps: u64, mishap: Mishap) {
        self.0.lock().plan = Some((steps, mishap));
    }

    /// Ends the process: nothing that it does from now on reaches the disk.
    pub fn halt(&self) {
        self.0.lock().is_halted = true;
    }

    pub fn is_halted(&self) -> bool {
        self.0.lock().is_halted
    }

    /// Whether a planned [`Mishap::Error`] has happened since the last start.
    pub fn has_failed_a_step(&self) -> bool {
        self.0.lock().has_failed_a_step
    }

    /// Lets a new process in. The page cache is as the last one left it.
    pub fn restart(&self) {
        let mut state = self.0.lock();
        (state.is_halted, state.has_failed_a_step, state.plan, state.run) =
            (false, false, None, state.run + 1);
    }

    /// Loses the page cache, and any part of what was not synced.
    pub fn cut_power(&self) {
        let state = &mut *self.0.lock();
        for relink in state.unsynced_links.drain(..).filter(|_| state.random.bool()) {
            relink.apply(&mut state.durable_names);
        }
        state.names = state.durable_names.clone();
        state.durable_names.retain(|path, _| {
            directory_of(path).is_empty() || state.names.contains_key(directory_of(path))
        });
        for inode in state.durable_names.values_mut() {
            let mut old = inode.lock();
            old.sync_some(&mut state.random);
            // A file that a half-lost rename left under two names becomes two files.
            let survivor = Inode {
                cached: old.durable.clone(),
                durable: old.durable.clone(),
                unsynced: Vec::new(),
            };
            drop(old);
            *inode = Arc::new(Mutex::new(survivor));
        }
        state.names = state.durable_names.clone();
    }

    /// The bytes that all files hold.
    pub fn used(&self) -> u64 {
        self.0.lock().used()
    }

    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity = bytes;
    }

    fn file(&self, inode: Arc<Mutex<Inode>>, run: u64) -> Arc<dyn File> {
        Arc::new(SimFile { disk: self.clone(), inode, run })
    }
}

impl Disk for SimDisk {
    fn lock(&self) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(()))
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        let (mut state, inode) = (self.0.lock(), Arc::<Mutex<Inode>>::default());
        state.relink(vec![(path.into(), Some(inode.clone()))])?;
        Ok(self.file(inode, state.run))
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        let state = self.0.lock();
        Ok(self.file(state.inode(path)?, state.run))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        let inode = state.inode(from)?;
        state.relink(vec![(to.into(), Some(inode)), (from.into(), None)])
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        state.inode(path)?;
        state.relink(vec![(path.into(), None)])
    }

    fn create_directory(&self, path: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.inode(path).is_ok() {
            Ok(())
        } else {
            state.relink(vec![(path.into(), Some(Arc::default()))])
        }
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let state = self.0.lock();
        state.check()?;
        let inside = state.names.keys().filter(|path| directory_of(path) == directory);
        Ok(inside.map(|path| path[directory.len()..].trim_start_matches('/').to_owned()).collect())
    }

    fn sync_directory(&self, directory: &str) -> io::Result<()> {
        let state = &mut *self.0.lock();
        state.step()?.then_some(()).ok_or_else(injected)?;
        for relink in state.unsynced_links.extract_if(.., |relink| relink.directory == directory) {
            relink.apply(&mut state.durable_names);
        }
        Ok(())
    }

    fn locate(&self, path: &str) -> PathBuf {
        path.into()
    }
}

struct SimFile {
    disk: SimDisk,
    inode: Arc<Mutex<Inode>>,
    run: u64,
}

impl SimFile {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.disk.0.lock();
        state.check()?;
        if state.run == self.run { Ok(state) } else { Err(injected()) }
    }

    fn grow(&self, state: &State, size: usize) -> io::Result<()> {
        let extra = size.saturating_sub(self.inode.lock().cached.len()) as u64;
        if extra > 0 && state.capacity < u64::MAX && state.used() + extra > state.capacity {
            return Err(ErrorKind::StorageFull.into());
        }
        let mut inode = self.inode.lock();
        let size = size.max(inode.cached.len());
        inode.cached.resize(size, 0);
        Ok(())
    }
}

impl File for SimFile {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (_state, inode) = (self.state()?, self.inode.lock());
        let held = inode.cached.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        held.map(|held| buffer.copy_from_slice(held)).ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.state()?;
        let is_whole = state.step()?;
        let bytes = if is_whole { bytes } else { &bytes[..state.random.usize(..=bytes.len())] };
        self.grow(&state, offset as usize + bytes.len())?;
        let mut inode = self.inode.lock();
        overwrite(&mut inode.cached, offset as usize, bytes);
        inode.unsynced.push((offset as usize, bytes.to_vec()));
        is_whole.then_some(()).ok_or_else(injected)
    }

    fn size(&self) -> io::Result<u64> {
        self.state().map(|_| self.inode.lock().cached.len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<bool> {
        let mut state = self.state()?;
        state.step()?.then_some(()).ok_or_else(injected)?;
        self.grow(&state, size as usize)?;
        self.inode.lock().cached.truncate(size as usize);
        Ok(true)
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.state()?;
        if state.step()? {
            self.inode.lock().sync();
            return Ok(());
        }
        if !state.is_halted {
            self.inode.lock().sync_some(&mut state.random);
        }
        Err(injected())
    }
}
