//! A context's table of rows, as its own process keeps it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::atomic::{
    Ordering::{Relaxed, Release},
    fence,
};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getrlimit};

use super::layout::{Layout, MAGIC, Mapped, ROWS, RowLabel, VERSION, Words, state};
use super::{Counter, Row, snapshot};
use crate::error::{Error, ErrorKind};
use crate::events::Peer;
use crate::stats::{Label, Stats};
use crate::util::{lock, random_id};

/// Works out a subscriber's lag when somebody asks, so that its thread never has to.
pub(crate) type LagGauge = Box<dyn Fn() -> u64 + Send>;

struct Table {
    file: File,
    map: Mapped,
    id: u64,
    /// Also held for every change to the header and the labels.
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    returned: Vec<usize>,
    last_id: u64,
    has_reported_shortage: bool,
    gauges: HashMap<usize, LagGauge>,
}

impl Table {
    /// Makes a change that readers see all of or none of.
    fn change<T>(&self, change: impl FnOnce(&Layout, &mut Books) -> T) -> T {
        let (mut books, generation) = (lock(&self.books), &self.map.header.generation);
        let before = generation.load(Relaxed);
        generation.store(before + 1, Relaxed);
        // This and the Release below pair with the fences in `snapshot::read_foreign`.
        fence(Release);
        let outcome = change(&self.map, &mut books);
        generation.store(before + 2, Release);
        outcome
    }
}

/// One context's table of rows.
#[derive(Clone)]
pub struct Counters(Arc<Table>);

impl Counters {
    /// Maps an empty table. Memory is spent only on rows in use.
    pub fn new() -> io::Result<Self> {
        let (id, flags) = (random_id(), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let file = File::from(crate::fork::descriptor(|| {
            memfd_create(file_name(id), flags)
        })?);
        let len = size_of::<Layout>() as u64;
        // `ulimit -f` covers files in memory too, and exceeding it is fatal. Under a low one the
        // file stays empty, and only this process sees its counters.
        let fits = getrlimit(Resource::Fsize)
            .current
            .is_none_or(|limit| len <= limit);
        file.set_len(if fits { len } else { 0 })?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let map = match fits {
            // SAFETY: sized and sealed just above.
            true => unsafe { Mapped::new(&file, true) },
            false => Mapped::private(),
        }?;
        // Leaves ours the only way to write. Before Linux 5.1 a reader is only trusted not to.
        let _ = fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
        let _ = fcntl_add_seals(&file, SealFlags::SEAL);
        let program = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
        map.header
            .command
            .write(&program.file_name().unwrap_or_default().to_string_lossy());
        map.header.magic.store(MAGIC, Relaxed);
        map.header.version.store(VERSION, Relaxed);
        Ok(Self(Arc::new(Table {
            file,
            map,
            id,
            books: Mutex::default(),
        })))
    }

    /// A row of zeros, which returns to the table when its last clone is dropped.
    pub fn row(&self) -> Row {
        let storage = self.0.change(|Layout { header, .. }, books| {
            let used = header.rows_used.load(Relaxed) as usize;
            let Some(index) = books.returned.pop().or((used < ROWS).then_some(used)) else {
                header.rows_missing.fetch_add(1, Relaxed);
                return RowStorage::Private(Box::default());
            };
            header.rows_used.store(used.max(index + 1) as u64, Relaxed);
            RowStorage::Table(index)
        });
        Row::new(RowOwner {
            table: Arc::clone(&self.0),
            storage,
            endpoint: OnceLock::new(),
        })
    }

    /// Tells this table from every other, on any host.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn file(&self) -> &File {
        &self.0.file
    }

    /// Brings up to date what is only worked out on demand.
    pub(crate) fn read_gauges(&self) {
        for (index, gauge) in &lock(&self.0.books).gauges {
            self.0.map.rows[*index][Counter::Lag as usize].store(gauge(), Relaxed);
        }
    }

    /// These endpoints' counters, each followed by its peers'.
    pub(crate) fn stats_of<'a>(&self, endpoints: impl Iterator<Item = &'a Row>) -> Vec<Stats> {
        let ids: HashSet<u64> = endpoints.map(Row::id).collect();
        self.read_gauges();
        let _unchanging = lock(&self.0.books);
        snapshot::read(&self.0.map, |id| ids.contains(&id))
    }
}

/// What the table with `id` is called under `/proc`.
pub(crate) fn file_name(id: u64) -> String {
    format!("verbus-counters.{id:016x}")
}

enum RowStorage {
    Table(usize),
    Private(Box<Words>),
}

/// What the clones of a row share.
pub(super) struct RowOwner {
    table: Arc<Table>,
    storage: RowStorage,
    /// The row that a peer's adds to.
    endpoint: OnceLock<Row>,
}

impl RowOwner {
    pub fn words(&self) -> &Words {
        match &self.storage {
            RowStorage::Table(index) => &self.table.map.rows[*index],
            RowStorage::Private(words) => words,
        }
    }

    fn index(&self) -> Option<usize> {
        match self.storage {
            RowStorage::Table(index) => Some(index),
            RowStorage::Private(_) => None,
        }
    }

    fn row_label(&self) -> Option<&RowLabel> {
        Some(&self.table.map.labels[self.index()?])
    }
}

impl Drop for RowOwner {
    fn drop(&mut self) {
        self.table.change(|Layout { header, .. }, books| {
            let heir = self
                .endpoint
                .get()
                .and_then(|endpoint| endpoint.owner.row_label());
            for (counter, word) in self.words().iter().enumerate() {
                let total = word.swap(0, Relaxed);
                if let Some(heir) = heir.filter(|_| counter != Counter::Lag as usize) {
                    heir.departed[counter].fetch_add(total, Relaxed);
                }
            }
            let Some(row_label) = self.row_label() else {
                header.rows_missing.fetch_sub(1, Relaxed);
                return;
            };
            let words = [&row_label.state, &row_label.id]
                .into_iter()
                .chain(&row_label.departed);
            words.for_each(|word| word.store(0, Relaxed));
            books.returned.extend(self.index());
        });
    }
}

/// Showing a row to readers.
impl Row {
    fn id(&self) -> u64 {
        self.owner
            .row_label()
            .map_or(0, |row_label| row_label.id.load(Relaxed))
    }

    /// Why it cannot be shown, if it is the first such row to be asked.
    pub(crate) fn take_shortage(&self) -> Option<Error> {
        let is_first = self.owner.index().is_none()
            && !std::mem::replace(
                &mut lock(&self.owner.table.books).has_reported_shortage,
                true,
            );
        is_first.then(|| {
            let message = format!(
                "the statistics have their limit of {ROWS} endpoints and peers, so further ones \
                 work but are not listed; spread them over more processes"
            );
            Error::new(ErrorKind::Exhausted, message)
        })
    }

    /// The peer that it is shown as.
    pub(crate) fn peer(&self) -> Option<Peer> {
        self.owner.row_label()?.read_peer()
    }

    /// Shows the row as an endpoint's, or changes its label.
    pub(crate) fn show_as_endpoint(&self, label: &Label) {
        self.show(state::ENDPOINT, |row_label| row_label.write_endpoint(label));
    }

    /// Shows the row as that of a peer of `endpoint`, whose totals include it from now on.
    pub(crate) fn show_as_peer(&self, endpoint: &Row, peer: &Peer) {
        let endpoint = self.owner.endpoint.get_or_init(|| endpoint.clone());
        self.show(state::PEER, |row_label| {
            row_label.endpoint.store(endpoint.id(), Relaxed);
            row_label.write_peer(peer);
        });
    }

    fn show(&self, state: u64, write: impl FnOnce(&RowLabel)) {
        let Some(row_label) = self.owner.row_label() else {
            return;
        };
        self.owner.table.change(|_, books| {
            if row_label.id.load(Relaxed) == 0 {
                books.last_id += 1;
                row_label.id.store(books.last_id, Relaxed);
            }
            write(row_label);
            row_label.state.store(state, Relaxed);
        });
    }

    /// Takes the row's lag from `gauge`, until the row is hidden.
    pub(crate) fn gauge_lag(&self, gauge: LagGauge) {
        lock(&self.owner.table.books)
            .gauges
            .extend(self.owner.index().zip(Some(gauge)));
    }

    pub(crate) fn hide(&self) {
        let Some((index, row_label)) = self.owner.index().zip(self.owner.row_label()) else {
            return;
        };
        let state = self
            .owner
            .endpoint
            .get()
            .map_or(state::HIDDEN, |_| state::LEAVING);
        // Dropped out here, as it may unmap a ring.
        let _gauge = self.owner.table.change(|_, books| {
            row_label.state.store(state, Relaxed);
            books.gauges.remove(&index)
        });
    }
}
