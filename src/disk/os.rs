use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::{Disk, File, if_present};
use crate::message::{Error, Result};

/// A real directory. All that it creates is private to its owner.
pub(crate) struct OsDisk {
    root: PathBuf,
}

impl OsDisk {
    pub fn new(root: &Path) -> Result<Self> {
        // Files are opened for as long as the bus runs, and the working directory may change.
        let root = std::path::absolute(root)
            .map_err(|error| Error::io(format_args!("find {root:?}"), error))?;
        Ok(Self { root })
    }

    /// Makes the directory and its missing parents, durably.
    pub fn create_root(&self) -> Result<()> {
        let missing: Vec<&Path> = self.root.ancestors().take_while(|path| !path.exists()).collect();
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
            let mut parents = missing.iter().filter_map(|path| path.parent());
            parents.try_for_each(|parent| fs::File::open(parent)?.sync_all())
        };
        create().map_err(|error| Error::io(format_args!("create {}", self.root.display()), error))
    }

    fn options() -> OpenOptions {
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(0o600);
        options
    }
}

impl Disk for OsDisk {
    fn lock(&self) -> Result<Box<dyn Send + Sync>> {
        let path = self.locate("lock");
        let failed = |error| Error::io(format_args!("lock {}", path.display()), error);
        let file = Self::options().create(true).open(&path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(failed(error)),
            Err(TryLockError::WouldBlock) => {
                let note = fs::read_to_string(&path).ok().filter(|note| !note.is_empty());
                let holder = note.unwrap_or_else(|| "another process".into());
                let pid = holder.split(' ').nth(1).and_then(|pid| pid.parse().ok());
                return Err(Error::Held { directory: self.root.clone(), holder, pid });
            }
        }
        // Later arguments may hold secrets.
        let command: Vec<_> = std::env::args_os().take(2).collect();
        let note =
            format!("process {} ({})", std::process::id(), command.join(" ".as_ref()).display());
        // The note is a courtesy: a full disk must not keep the bus from opening.
        let _ = file.set_len(0).and_then(|()| file.write_all_at(note.as_bytes(), 0));
        Ok(Box::new(Lock(file)))
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        OsFile::open(self.locate(path), Self::options().create(true).truncate(true))
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        OsFile::open(self.locate(path), &Self::options())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.locate(from), self.locate(to))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        fs::remove_file(self.locate(path))
    }

    fn create_directory(&self, path: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.locate(path))
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in if_present(fs::read_dir(self.locate(directory)))?.into_iter().flatten() {
            names.extend(entry?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    }

    fn sync_directory(&self, directory: &str) -> io::Result<()> {
        fs::File::open(self.locate(directory))?.sync_all()
    }

    fn locate(&self, path: &str) -> PathBuf {
        if path.is_empty() { self.root.clone() } else { self.root.join(path) }
    }
}

struct Lock(fs::File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.set_len(0);
        // Closing alone would leave it locked while a child that is being spawned shares it.
        let _ = self.0.unlock();
    }
}

struct OsFile {
    file: fs::File,
    path: PathBuf,
    /// The same file without the page cache, where the file system allows that.
    direct: OnceLock<Option<fs::File>>,
}

impl OsFile {
    fn open(path: PathBuf, options: &OpenOptions) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Self { file: options.open(&path)?, path, direct: OnceLock::new() }))
    }

    fn open_direct(&self) -> Option<fs::File> {
        #[cfg(target_os = "linux")]
        return OsDisk::options()
            .custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32)
            .open(&self.path)
            .ok();
        #[cfg(not(target_os = "linux"))]
        None
    }
}

impl File for OsFile {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Filling the page cache with a log that is rarely read again costs more than the write does.
    fn write_blocks_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let direct = self.direct.get_or_init(|| self.open_direct());
        direct.as_ref().unwrap_or(&self.file).write_all_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<bool> {
        use rustix::fs::{FallocateFlags, fallocate};
        let before = self.size()?;
        if size <= before {
            return self.file.set_len(size).map(|()| true);
        }
        match fallocate(&self.file, FallocateFlags::empty(), before, size - before) {
            Ok(()) => Ok(true),
            Err(rustix::io::Errno::OPNOTSUPP) => self.file.set_len(size).map(|()| false),
            Err(error) => {
                // A failed allocation may keep what it got, which is the last of the disk.
                self.file.set_len(before)?;
                Err(error.into())
            }
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}
