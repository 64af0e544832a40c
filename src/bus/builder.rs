use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Bus;
use crate::disk::{OsDisk, if_present};
use crate::engine::{Link, holds_a_bus};
use crate::message::{Caller, Error, Result, Settings};

type Change = Box<dyn FnOnce(&mut Settings) + Send>;

/// How to open a bus.
///
/// ```no_run
/// # async fn open() -> tapebus::Result<()> {
/// let bus = tapebus::Bus::builder(".tapebus").configure(|settings| settings.max_retries = 5).open().await?;
/// # Ok(()) }
/// ```
pub struct Builder {
    directory: PathBuf,
    changes: Vec<Change>,
    may_create: bool,
}

impl Bus {
    /// Opens the bus in a directory, making it if need be, and recovers from any crash.
    pub async fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::builder(directory).open().await
    }

    /// Starts on opening a bus with other than the defaults.
    pub fn builder(directory: impl AsRef<Path>) -> Builder {
        Builder { directory: directory.as_ref().into(), changes: Vec::new(), may_create: true }
    }
}

impl Builder {
    /// Changes settings, over both the defaults and the directory's `tapebus.toml`.
    pub fn configure(mut self, change: impl FnOnce(&mut Settings) + Send + 'static) -> Self {
        self.changes.push(Box::new(change));
        self
    }

    /// Whether to make a bus where there is none. The default is to.
    pub fn create(self, may_create: bool) -> Self {
        Self { may_create, ..self }
    }

    /// Opens the bus. One process holds a directory at a time.
    pub async fn open(self) -> Result<Bus> {
        let mut settings = read_settings(&self.directory)?;
        self.changes.into_iter().for_each(|change| change(&mut settings));
        settings.check()?;
        let disk = OsDisk::new(&self.directory)?;
        if self.may_create {
            disk.create_root()?;
        } else {
            holds_a_bus(&disk)?;
        }
        let settings = Arc::new(settings);
        let link = Arc::new(Link::open(Arc::new(disk), settings.clone()).await?);
        Ok(Bus { link, settings, caller: Arc::new(Caller::admin()), interceptor: None })
    }
}

pub(crate) fn read_settings(directory: &Path) -> Result<Settings> {
    let path = directory.join("tapebus.toml");
    let text = if_present(fs::read_to_string(&path))
        .map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
    Settings::from_toml(&text.unwrap_or_default()).map_err(|error| error.within(path.display()))
}
