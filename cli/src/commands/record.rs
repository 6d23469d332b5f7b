//! `verbus record`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::Timespec;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use verbus::{Gap, Message, StreamId, Subscriber};
use verbus_recording::folder::{self, ARCHIVE_LOCK};
use verbus_recording::{Compression, Ending, FileWriter, FolderWriter, Place, Recorder, Rotation};

use crate::flags::{Common, check_patterns, positive_size, seconds};
use crate::history::HistoryFlags;
use crate::notice::{Progress, notice};
use crate::receiving::{Sink, Subscription, Until};
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::{output, stop};

/// The longest that a message waits in memory, if the disk keeps up.
const FLUSH_EVERY: Duration = Duration::from_millis(100);
const ROTATE_SIZE: u64 = 1 << 30;

/// Write messages, with their topics, times, streams, gaps and breaks, to an MCAP file or a folder
#[derive(clap::Args)]
#[command(override_usage = "verbus record [OPTIONS] <ADDRESS> <PATTERN>... <FILE>")]
#[command(after_help = "Examples:
  verbus record shm://feed 'itch.>' day.mcap --until-end
  verbus record shm://feed '>' days/ --rotate-age 1h --compress zstd
  verbus replay shm://again day.mcap")]
pub struct Args {
    /// Where the publisher listens, such as shm://NAME or rdma://HOST:PORT[,HOST:PORT...]. With
    /// ?listen=subscriber, where to listen
    address: String,

    /// A topic, in which * is any one word and a final > is one or more. Quote it
    pattern: String,

    /// The recording to make; - for stdout; a folder to add numbered files to. More patterns may come before it
    // Not a list of patterns and then a file, between which clap would take no flag.
    #[arg(required = true, value_name = "FILE")]
    rest: Vec<PathBuf>,

    /// Overwrite FILE if it exists
    #[arg(long, visible_alias = "overwrite")]
    force: bool,

    /// Record into a folder, and begin a new file after this many bytes [default: 1GiB]
    #[arg(long, value_name = "BYTES", value_parser = positive_size)]
    rotate_size: Option<u64>,

    /// Record into a folder, and close each file this long after its first message
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    rotate_age: Option<Duration>,

    /// Compress each chunk
    #[arg(long, value_name = "none|lz4|zstd", default_value_t)]
    compress: Compression,

    #[command(flatten)]
    history: HistoryFlags,

    #[command(flatten)]
    until: Until,

    #[command(flatten)]
    common: Common,
}

impl Args {
    /// `None` unless `path` is to be a folder.
    fn rotation(&self, path: &Path) -> Result<Option<Rotation>> {
        let is_folder = path != Path::new("-") && path.is_dir();
        let is_asked = self.rotate_size.is_some() || self.rotate_age.is_some();
        if !is_asked && !is_folder && !path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Ok(None);
        }
        let name = path.display();
        if !is_folder && (path == Path::new("-") || path.exists()) {
            return Err(Failure::usage(format!(
                "{name} is not a folder, which a recording that rotates needs; name one, new or old"
            )));
        } else if !self.history.archive.is_empty() {
            return Err(Failure::usage(
                "--archive records one file; for a folder that goes on from archives, use `verbus archive --archive`",
            ));
        } else if self.force {
            return Err(Failure::usage(format!(
                "--force does not empty a folder; drop it to add to {name}, or name another"
            )));
        }
        Ok(Some(Rotation {
            len: self.rotate_size.unwrap_or(ROTATE_SIZE),
            age: self.rotate_age.unwrap_or(Duration::MAX),
        }))
    }
}

pub fn run(args: Args) -> Outcome {
    let (path, more) = args.rest.split_last().expect("it is required");
    let more = more.iter().map(|it| it.display().to_string());
    let patterns = Vec::from_iter([args.pattern.clone()].into_iter().chain(more));
    // The address and the patterns are checked before any file is made or emptied.
    check_patterns(&patterns)?;
    let is_stdout = path == Path::new("-");
    let rotation = args.rotation(path)?;
    if is_stdout {
        stop::follow_output()?;
    }
    // Opening a named pipe waits for its reader, so Ctrl-C must not be caught yet.
    let is_special = rotation.is_none() && is_special(path);
    let special = is_special.then(|| open_special(path)).transpose()?;
    let session = Session::open(
        &Common {
            cpu: None,
            ..args.common
        },
        &args.address,
    )?;
    let name = path.display().to_string();
    let failed = |cause| cannot_write(&name, &cause);
    // For a folder this is the folder itself, which holds the lock.
    let file = match special {
        Some(special) => special,
        None if rotation.is_some() => hold_folder(path)?,
        None => create(path, args.force)?,
    };
    let (recorder, unresumed) = match rotation {
        Some(rotation) => {
            let opened = FolderWriter::open(path, rotation, args.compress, |it| notice!("{it}"));
            let mut writer = opened.map_err(failed)?;
            let open_streams = HashMap::from_iter(writer.open_streams.drain());
            (Recorder::start(writer), open_streams)
        }
        None => {
            let created = (file.try_clone()).and_then(|it| FileWriter::create(it, args.compress));
            let writer = created.map_err(|cause| match cause.kind() {
                ErrorKind::BrokenPipe if is_stdout => Failure::OutputClosed,
                _ => failed(cause),
            })?;
            (Recorder::start(writer), HashMap::new())
        }
    };
    let mut sink = Recording {
        recorder: recorder.map_err(|cause| Failure::io("start a thread", &cause))?,
        name: &name,
        named_file: (!is_special && has_name(&file)).then_some(&file),
        flushed: Instant::now(),
        unresumed,
        stream: 0,
        missed: 0,
    };
    // Only now, so that the thread that writes does not share our CPU.
    args.common.cpu.map_or(Ok(()), verbus::pin_to_cpu)?;
    let mut subscriber = args.history.subscribe(&session.node, &patterns, None)?;

    let mut subscription = Subscription::new(&session, args.until);
    let outcome = subscription.run(&mut subscriber, &mut sink, Progress::new(args.until.count));
    drop(subscriber);
    subscription.lost = subscription.lost.saturating_add(sink.missed);
    let done = Done::with_lost(subscription.lost);
    let is_kept = sink.check_kept();
    let finished = sink.recorder.finish().map_err(failed);
    if is_stdout && output::is_closed_within(Some(&Timespec::default())) && finished.is_err() {
        return Ok(done);
    }
    let finished = finished.and(is_kept).and_then(|()| match file.sync_data() {
        // A pipe has nothing to sync.
        Err(cause) if cause.kind() != ErrorKind::InvalidInput => Err(failed(cause)),
        _ => Ok(()),
    });
    let verb = if finished.is_ok() {
        "recorded"
    } else {
        "received"
    };
    notice!("{verb} {}", subscription.summary());
    finished.and(outcome).map(|_| done)
}

fn is_special(path: &Path) -> bool {
    path == Path::new("-") || path.metadata().is_ok_and(|about| !about.is_file())
}

fn cannot_write(name: &str, cause: &io::Error) -> Failure {
    Failure::new(format!("{name}: {}", Failure::io("write", cause)))
}

/// Opens stdout, a pipe or a device.
fn open_special(path: &Path) -> Result<File> {
    let file = match path == Path::new("-") {
        true if io::stdout().is_terminal() => {
            return Err(Failure::usage(
                "stdout is a terminal; name a file, or redirect it",
            ));
        }
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false => File::create(path),
    };
    file.map_err(|cause| cannot_write(&path.display().to_string(), &cause))
}

/// Makes an empty file, and locks it against other recorders.
fn create(path: &Path, may_overwrite: bool) -> Result<File> {
    let is_numbered = path.file_name().and_then(|it| folder::number(it.to_str()?));
    if let Some(folder) = is_numbered.and(path.parent()) {
        refuse_archive(folder)?;
    }
    let name = path.display().to_string();
    let failed = |cause: io::Error| match cause.kind() {
        ErrorKind::AlreadyExists => Failure::new(format!(
            "{name} exists already; choose another name, or overwrite it with --force"
        )),
        _ => cannot_write(&name, &cause),
    };
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(false)
        .create_new(!may_overwrite);
    let file = options.open(path).map_err(failed)?;
    lock(&file, path)?;
    file.set_len(0).map_err(failed)?;
    Ok(file)
}

/// Makes the folder if need be, and locks it against other recorders.
fn hold_folder(path: &Path) -> Result<File> {
    refuse_archive(path)?;
    let folder = std::fs::create_dir_all(path).and_then(|()| File::open(path));
    let folder = folder.map_err(|cause| cannot_write(&path.display().to_string(), &cause))?;
    lock(&folder, path).map(|()| folder)
}

fn refuse_archive(folder: &Path) -> Result<()> {
    match folder.join(ARCHIVE_LOCK).symlink_metadata() {
        Ok(_) => Err(Failure::new(format!(
            "{} is an archive's folder, since it has {ARCHIVE_LOCK}; record into another",
            folder.display()
        ))),
        Err(_) => Ok(()),
    }
}

fn lock(file: &File, path: &Path) -> Result<()> {
    match flock(file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(Failure::new(format!(
            "{} is being written by another recorder; stop that one, or choose another name",
            path.display()
        ))),
        // Any other failure means a filesystem without locks, which is no reason to refuse.
        _ => Ok(()),
    }
}

fn has_name(file: &File) -> bool {
    !file.metadata().is_ok_and(|about| about.nlink() == 0)
}

struct Recording<'a> {
    recorder: Recorder,
    name: &'a str,
    named_file: Option<&'a File>,
    flushed: Instant,
    /// For each stream that an earlier run left open and this one has not had, its next number.
    unresumed: HashMap<u64, u64>,
    /// That of the last message or gap.
    stream: u64,
    /// What those streams sent between the runs.
    missed: u64,
}

impl Recording<'_> {
    /// The place of the next message or gap.
    #[inline]
    fn place(&mut self, stream: StreamId, sequence: u64) -> Result<Place> {
        let place = Place {
            stream: stream.get(),
            sequence,
            scope: 0,
        };
        if std::mem::replace(&mut self.stream, place.stream) != place.stream {
            self.resume(place)?;
        }
        Ok(place)
    }

    /// Records a gap for what a stream sent between runs, which would else pass for filtered out.
    #[inline(never)]
    fn resume(&mut self, place: Place) -> Result<()> {
        let next = self.unresumed.remove(&place.stream);
        let Some(sequence) = next.filter(|next| *next < place.sequence) else {
            return Ok(());
        };
        let count = place.sequence - sequence;
        notice!("gap: {count} messages lost since the last run");
        self.missed = self.missed.saturating_add(count);
        let added = self.recorder.gap(Place { sequence, ..place }, count, now());
        added.map_err(|cause| cannot_write(self.name, &cause))
    }

    fn ending(&mut self, stream: StreamId, ending: Ending) -> Result<()> {
        // Nothing says how much a stream sent between the runs if its end comes first.
        let ending = match self.unresumed.contains_key(&stream.get()) {
            true => Ending::Interrupted,
            false => ending,
        };
        let added = self.recorder.ending(stream.get(), ending, now());
        added.map_err(|cause| cannot_write(self.name, &cause))
    }

    /// Writes to a file that has been removed succeed, and are lost. Renaming it does no harm.
    fn check_kept(&self) -> Result<()> {
        if self.named_file.is_none_or(has_name) {
            return Ok(());
        }
        let name = self.name;
        Err(Failure::new(format!(
            "{name} was removed while it was being written, and the recording with it"
        )))
    }
}

fn now() -> u64 {
    verbus_proto::time::since_1970(SystemTime::now())
}

impl Sink for Recording<'_> {
    #[inline]
    fn message(&mut self, message: Message<'_>) -> Result<()> {
        let recorded = verbus_recording::Message {
            place: self.place(message.stream(), message.sequence())?,
            topic: message.topic(),
            schema: message.schema_id(),
            time: now(),
            stamp: message.sent_at_ns(),
            bytes: message.bytes(),
        };
        let added = self.recorder.message(&recorded);
        added.map_err(|cause| cannot_write(self.name, &cause))
    }

    fn gap(&mut self, gap: Gap) -> Result<()> {
        let first = self.place(gap.stream, gap.first)?;
        let added = self.recorder.gap(first, gap.count, now());
        added.map_err(|cause| cannot_write(self.name, &cause))
    }

    fn end(&mut self, stream: StreamId) -> Result<()> {
        self.ending(stream, Ending::End)
    }

    fn interrupted(&mut self, stream: StreamId) -> Result<()> {
        self.ending(stream, Ending::Interrupted)
    }

    /// Flushes on a timer and not at every pause, or a slow feed would fill the disk's queue with
    /// single messages.
    fn flush(&mut self) -> Result<()> {
        if self.flushed.elapsed() < FLUSH_EVERY {
            return Ok(());
        }
        self.flushed = Instant::now();
        self.check_kept()?;
        self.recorder
            .flush()
            .map_err(|cause| cannot_write(self.name, &cause))
    }

    fn pause(&self, session: &Session, subscriber: &Subscriber, timeout: Duration) {
        session.pause(
            &[subscriber],
            timeout.min(FLUSH_EVERY.saturating_sub(self.flushed.elapsed())),
        );
    }
}
