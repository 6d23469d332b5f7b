//! The directory where the processes of one host find each other.

mod socket;

use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{Error, ErrorKind, Result};

pub(crate) use socket::{Connection, Input, Listener, label};

/// `$VERBUS_DIR`, or else a directory private to the user. It holds only sockets and lock files.
#[derive(Debug)]
pub struct Rendezvous {
    path: PathBuf,
    handle: File,
    is_chosen: bool,
}

impl Rendezvous {
    /// Opens the directory, making it if need be.
    pub fn open() -> Result<Self> {
        let chosen = std::env::var_os("VERBUS_DIR").filter(|path| !path.is_empty());
        Self::open_at(chosen.map(|path| std::path::absolute(&path).unwrap_or_else(|_| path.into())))
    }

    /// Opens the same path afresh, in case the directory has been removed or replaced.
    pub fn reopen(&self) -> Result<Self> {
        Self::open_at(self.is_chosen.then(|| self.path.clone()))
    }

    fn open_at(chosen: Option<PathBuf>) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        // Not `$XDG_RUNTIME_DIR`: a service and a login shell of one user would not meet there.
        let default = || PathBuf::from(format!("/dev/shm/verbus-{user}"));
        let path = chosen.clone().unwrap_or_else(default);
        let failed = |cause| {
            let (path, kind) = (path.display(), ErrorKind::Io);
            Error::new(
                kind,
                format!("cannot use {path}: {cause}; set VERBUS_DIR to a directory"),
            )
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .map_err(failed)?;
        let handle = File::open(&path).map_err(failed)?;
        let found = handle.metadata().map_err(failed)?;
        if chosen.is_none() && (found.uid() != user || found.mode() & 0o077 != 0) {
            return Err(failed(std::io::Error::other(
                "it is not private to this user",
            )));
        }
        Ok(Self {
            path,
            handle,
            is_chosen: chosen.is_some(),
        })
    }

    /// The directory's path, for people.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path to `name` in the directory, short enough for a Unix socket however deep that is.
    pub fn entry(&self, name: &str) -> PathBuf {
        PathBuf::from(format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()))
    }

    /// Removes the sockets whose owners are dead.
    pub(crate) fn sweep(&self) {
        for name in self.list("").iter().filter(|name| name.contains('@')) {
            let _ = Connection::dial(self, name);
        }
    }

    /// The names in the directory that start with `prefix`.
    pub fn list(&self, prefix: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.entry(""))
            .into_iter()
            .flatten()
            .flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| name.starts_with(prefix)).collect()
    }
}
