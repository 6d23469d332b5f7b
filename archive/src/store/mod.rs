//! What is on disk, and what is known of it. It starts no thread, so tests drive it step by step.
//!
//! One thread appends with the [`Writer`], any may call [`Store::sync`], and the server only reads.
//! Locks are taken in the order of [`Store`]'s fields. The first is held across a sync, and no
//! other but that of the last values across any I/O. They can be read while the state is saved.

pub mod catalogue;
pub mod disk;
mod encoding;
pub mod index;
pub mod last;
mod mark;
mod overflow;
mod recovery;
mod state;
mod syncer;
mod writer;

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use verbus::{Error, ErrorKind, Event};
use verbus_proto::history::wire::Source;

use self::catalogue::Catalogue;
use self::disk::Disk;
use self::index::OpenSegment;
use self::last::LastValues;
pub use self::mark::kept_segments;
use self::syncer::Syncer;
pub use self::writer::{Batch, Writer};

pub struct Store {
    pub disk: Box<dyn Disk>,
    pub on_event: Arc<dyn Fn(Event) + Send + Sync>,
    syncer: Mutex<Syncer>,
    last: RwLock<LastValues>,
    catalogue: Mutex<Catalogue>,
    /// The segment that is being written. It is set before the catalogue has that, and until its
    /// file has an index.
    writing: Mutex<Option<Arc<OpenSegment>>>,
    pub source: Mutex<Source>,
}

impl Store {
    pub fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        lock(&self.catalogue)
    }

    pub fn last(&self) -> RwLockReadGuard<'_, LastValues> {
        read(&self.last)
    }

    pub fn warn(&self, kind: ErrorKind, message: String) {
        (self.on_event)(Event::Warning(Error::new(kind, message)));
    }

    /// Reports a file that is not as it was written.
    fn report(&self, name: &str, what: impl Display) {
        let path = self.disk.path().join(name);
        self.warn(ErrorKind::Io, format!("{}: {what}", path.display()));
    }
}

/// A thread that panics stops the archive, so the others need only get to their ends.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}
