//! The flags with which a command subscribes from archives, and the file that keeps its place.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, flock};
use rustix::io::Errno;
use verbus::{History, Node, Start, Subscriber};

use crate::notice::notice;
use crate::status::{Failure, Result};

const SAVE_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args, Debug, Clone, Default)]
pub struct HistoryFlags {
    /// Take history, and whatever is missed later, from the archive that serves here. Repeat it for
    /// more
    #[arg(long, value_name = "ADDRESS")]
    pub archive: Vec<String>,

    /// Where to start: `start`, `last` for each topic's last message, a time such as
    /// 2027-01-04T14:30:00Z, or a position STREAM:NUMBER [default: live]
    #[arg(long, value_name = "START", requires = "archive")]
    from: Option<Start>,
}

impl HistoryFlags {
    /// `resumed` takes the place of `--from`.
    pub fn subscribe(
        &self,
        node: &Node,
        patterns: &[String],
        resumed: Option<Start>,
    ) -> Result<Subscriber> {
        if self.archive.is_empty() {
            return Ok(node.subscriber_of(patterns)?);
        }
        let start = resumed.or(self.from.clone()).unwrap_or(Start::Live);
        Ok(node.subscriber_with(patterns, &History::new(&self.archive, start))?)
    }
}

/// The file of `--resume`. Its first line is a [`Start`]. While the command runs, a second has the
/// length that stdout had there, so that what a killed run wrote afterwards can be taken back.
pub struct ResumeFile {
    name: String,
    /// Stdout, if it is a file that only this command writes.
    output: Option<File>,
    saved_at: Option<Instant>,
    last: String,
    texts: SyncSender<String>,
    /// Syncs and writes, which would otherwise hold the stream up.
    writer: Option<JoinHandle<io::Result<()>>>,
}

impl ResumeFile {
    /// Returns the start that the file holds, unless it is missing or empty.
    pub fn open(path: &Path) -> Result<(Self, Option<Start>)> {
        let name = path.display().to_string();
        let failed = |cause| Failure::io(format_args!("use {name}"), &cause);
        let mut options = File::options();
        let options = options.read(true).write(true).create(true);
        let mut file = options.open(path).map_err(failed)?;
        if !file.metadata().map_err(failed)?.is_file() {
            return Err(Failure::usage(format!(
                "--resume takes a regular file, and {name} is not one"
            )));
        } else if flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return Err(Failure::new(format!(
                "{name} is in use by another subscriber; stop that one, or choose another file"
            )));
        }
        let mut text = String::new();
        let unusable = |why: &dyn std::fmt::Display| {
            Failure::new(format!(
                "{name} holds no place to resume from, and is left as it is: {why}"
            ))
        };
        match file.read_to_string(&mut text) {
            Err(cause) if cause.kind() == ErrorKind::InvalidData => return Err(unusable(&cause)),
            outcome => outcome.map_err(failed)?,
        };
        let mut lines = text.trim_start_matches('\u{feff}').trim().lines();
        let start = lines.next().map(str::parse).transpose();
        let start = start.map_err(|cause: verbus::Error| unusable(&cause))?;
        let output = output_file();
        if let (Some(line), Some(output)) = (lines.next(), &output) {
            take_back(line.trim(), output, &name)?;
        }
        let (texts, to_write) = mpsc::sync_channel::<String>(0);
        let (path, synced) = (fs::canonicalize(path).map_err(failed)?, output_file());
        let writer = thread::Builder::new().name("verbus-resume".into());
        let writer = writer.spawn(move || {
            to_write
                .iter()
                .filter(|it| !it.is_empty())
                .try_for_each(|text| {
                    synced.as_ref().map_or(Ok(()), File::sync_data)?;
                    replace(&path, &text).map(|locked| drop(std::mem::replace(&mut file, locked)))
                })
        });
        let this = Self {
            writer: Some(writer.map_err(failed)?),
            output,
            saved_at: None,
            last: String::new(),
            texts,
            name,
        };
        Ok((this, start))
    }

    /// Whether to flush stdout and [save](Self::save).
    pub fn is_due(&self) -> bool {
        self.saved_at
            .is_none_or(|time| time.elapsed() >= SAVE_EVERY)
    }

    /// Notes the place of a subscriber whose messages have all been written.
    pub fn save(&mut self, subscriber: &Subscriber) -> Result<()> {
        let mut text = format!("{}\n", subscriber.checkpoint()?);
        if let Some(about) = self.output.as_ref().and_then(|it| it.metadata().ok()) {
            text += &format!("{} {}\n", identity(&about), about.len());
        }
        let is_first = self.saved_at.replace(Instant::now()).is_none();
        if is_first {
            // The second is taken once the first is on disk, as that must be before any output.
            let _ = (
                self.texts.send(text.clone()),
                self.texts.send(String::new()),
            );
        }
        if is_first || text == self.last || self.texts.try_send(text.clone()).is_ok() {
            self.last = text;
        }
        match self.writer.take_if(|it| it.is_finished()) {
            Some(writer) => conclude(writer, &self.name),
            None => Ok(()),
        }
    }

    /// Waits for the disk. With a subscriber, whose messages have all been written, that is its place.
    pub fn close(self, subscriber: Option<&Subscriber>) -> Result<()> {
        if let Some(subscriber) = subscriber {
            let _ = self.texts.send(format!("{}\n", subscriber.checkpoint()?));
        }
        drop(self.texts);
        self.writer.map_or(Ok(()), |it| conclude(it, &self.name))
    }
}

fn conclude(writer: JoinHandle<io::Result<()>>, name: &str) -> Result<()> {
    let outcome = writer.join().unwrap_or(Err(ErrorKind::Other.into()));
    outcome.map_err(|cause| Failure::io(format_args!("write {name}"), &cause))
}

/// Replaces a file atomically, and returns the new one, locked.
fn replace(path: &Path, text: &str) -> io::Result<File> {
    let mut part = PathBuf::from(path).into_os_string();
    part.push(".verbus-new");
    let mut file = File::create(&part)?;
    // A filesystem without locks is no reason to refuse.
    let _ = flock(&file, FlockOperation::NonBlockingLockExclusive);
    if let Ok(about) = fs::metadata(path) {
        file.set_permissions(about.permissions())?;
    }
    file.write_all(text.as_bytes())?;
    file.sync_data()?;
    fs::rename(part, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(file)
}

/// Tells a file from a later one with the same inode.
fn identity(about: &fs::Metadata) -> String {
    let born = about.created().map_or(0, verbus_proto::time::since_1970);
    format!("stdout {} {born}", about.ino())
}

fn output_file() -> Option<File> {
    let file_of = |it: &dyn AsFd| Some(File::from(it.as_fd().try_clone_to_owned().ok()?));
    let about = |it: &File| {
        it.metadata()
            .ok()
            .filter(fs::Metadata::is_file)
            .map(|it| identity(&it))
    };
    let errors = file_of(&io::stderr()).and_then(|it| about(&it));
    file_of(&io::stdout()).filter(|it| about(it).is_some_and(|it| Some(it) != errors))
}

/// Cuts off what a killed run wrote after the place that it saved, since that comes again.
fn take_back(line: &str, mut output: &File, name: &str) -> Result<()> {
    let failed = |cause| Failure::io("cut stdout back", &cause);
    let about = output.metadata().map_err(failed)?;
    let len = line
        .strip_prefix(&format!("{} ", identity(&about)))
        .and_then(|it| it.parse().ok());
    if let Some(len) = len.filter(|len| *len < about.len()) {
        let extra = about.len() - len;
        notice!("taking back {extra} bytes that were written after the place in {name}");
        output.set_len(len).map_err(failed)?;
        if !fcntl_getfl(output).is_ok_and(|it| it.contains(OFlags::APPEND)) {
            output.seek(SeekFrom::Start(len)).map_err(failed)?;
        }
    }
    Ok(())
}
