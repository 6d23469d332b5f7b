//! The file that is replayed. It is read on the sending thread, while its bytes are in cache.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::session::Session;
use crate::status::{Failure, Result};

/// How often a wait for a silent pipe looks up.
const LOOK_UP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

pub struct Source {
    pub name: String,
    file: File,
    /// Where the data starts and how long it is, unless it is a pipe.
    extent: Option<(u64, u64)>,
    /// Counts on through every pass.
    pub bytes_read: Cell<u64>,
}

impl Source {
    /// Opens `path`, or stdin for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin {
            "stdin".into()
        } else {
            path.display().to_string()
        };
        let open = || -> io::Result<_> {
            let mut file = match is_stdin {
                true => io::stdin().as_fd().try_clone_to_owned()?.into(),
                false => File::open(path)?,
            };
            let about = file.metadata()?;
            if about.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            let start = file.stream_position().ok().filter(|_| about.is_file());
            Ok((
                file,
                start.map(|start| (start, about.len().saturating_sub(start))),
            ))
        };
        let (file, extent) =
            open().map_err(|cause| Failure::new(format!("cannot read {name}: {cause}")))?;
        Ok(Self {
            name,
            file,
            extent,
            bytes_read: Cell::new(0),
        })
    }

    pub fn len(&self) -> Option<u64> {
        self.extent.map(|(_, len)| len)
    }

    /// Reads from the start. A read fails once a stop has been asked for.
    pub fn pass<'a>(&'a self, session: &'a Session) -> Result<impl Read + 'a> {
        if let Some((start, _)) = self.extent {
            let rewound = (&self.file).seek(SeekFrom::Start(start));
            rewound
                .map_err(|cause| Failure::new(format!("cannot rewind {}: {cause}", self.name)))?;
        }
        Ok(Pass {
            source: self,
            session,
        })
    }
}

struct Pass<'a> {
    source: &'a Source,
    session: &'a Session,
}

impl Read for Pass<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Source {
            file,
            extent,
            bytes_read,
            ..
        } = self.source;
        let is_readable = || {
            rustix::event::poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&LOOK_UP)) == Ok(1)
        };
        loop {
            if extent.is_some() || is_readable() {
                match (&*file).read(bytes) {
                    Err(cause)
                        if matches!(
                            cause.kind(),
                            ErrorKind::Interrupted | ErrorKind::WouldBlock
                        ) => {}
                    outcome => {
                        return outcome
                            .inspect(|len| bytes_read.set(bytes_read.get() + *len as u64));
                    }
                }
            }
            self.session
                .attend()
                .map_err(|_| io::Error::other("stopped"))?;
        }
    }
}
