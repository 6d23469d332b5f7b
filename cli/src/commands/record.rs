//! `verbus record`.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use signal_hook::consts::SIGXFSZ;
use verbus::{Gap, Message, Pattern, Subscriber};
use verbus_feeds::recording::Recorder;

use crate::flags::Common;
use crate::notice::{Progress, notice};
use crate::receiving::{Sink, Subscription, Until};
use crate::relay::source_failure;
use crate::session::Session;
use crate::status::{Failure, Outcome, Result};

/// The longest that a message waits in memory, if the disk keeps up.
const FLUSH_EVERY: Duration = Duration::from_millis(100);

/// Write messages, with their topics, times and gaps, to an MCAP file
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus record shm://feed 'itch.>' day.mcap --until-end
  verbus replay shm://again day.mcap")]
pub struct Args {
    /// Where the publisher listens, such as shm://NAME or rdma://HOST:PORT
    address: String,

    /// A topic, in which * is any one word and a final > is one or more. Quote it
    pattern: String,

    /// The recording to make; - for stdout
    file: PathBuf,

    /// Overwrite FILE if it exists
    #[arg(long, visible_alias = "overwrite")]
    force: bool,

    #[command(flatten)]
    until: Until,

    #[command(flatten)]
    common: Common,
}

pub fn run(args: Args) -> Outcome {
    // The address and the pattern are checked before any file is made or emptied.
    Pattern::new(&args.pattern)?;
    let session = Session::open(
        &Common {
            cpu: None,
            ..args.common
        },
        &args.address,
    )?;
    let name = args.file.display().to_string();
    let file = create(&args.file, args.force)?;
    // A limit on the file's size is then an error of the write, as a full disk is.
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
    let recorder = Recorder::start(
        file.try_clone()
            .map_err(|cause| cannot_write(&name, &cause))?,
    );
    let mut sink = Recording {
        recorder: recorder.map_err(|cause| source_failure(&name, &cause))?,
        name: &name,
        flushed: Instant::now(),
    };
    // Only now, so that the thread that writes does not share our CPU.
    args.common.cpu.map_or(Ok(()), verbus::pin_to_cpu)?;
    let mut subscriber = session.node.subscriber(&args.pattern)?;

    let mut subscription = Subscription::new(&session, args.until);
    let outcome = subscription.run(&mut subscriber, &mut sink, Progress::new(args.until.count));
    drop(subscriber);
    let finished = sink
        .recorder
        .finish()
        .map_err(|cause| source_failure(&name, &cause));
    let finished = finished.and_then(|()| match file.sync_data() {
        // A pipe has nothing to sync.
        Err(cause) if cause.kind() != ErrorKind::InvalidInput => Err(cannot_write(&name, &cause)),
        _ => Ok(()),
    });
    let verb = if finished.is_ok() {
        "recorded"
    } else {
        "received"
    };
    notice!("{verb} {}", subscription.summary());
    finished.and(outcome)
}

fn cannot_write(name: &str, cause: &io::Error) -> Failure {
    Failure::new(format!("{name}: cannot write: {cause}"))
}

fn create(path: &Path, may_overwrite: bool) -> Result<File> {
    let is_special = path.metadata().is_ok_and(|about| !about.is_file());
    let file = match path == Path::new("-") {
        true if io::stdout().is_terminal() => {
            return Err(Failure::usage(
                "stdout is a terminal; name a file, or redirect it",
            ));
        }
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false if may_overwrite || is_special => File::create(path),
        false => File::create_new(path),
    };
    let name = path.display().to_string();
    file.map_err(|cause| match cause.kind() {
        ErrorKind::AlreadyExists => Failure::new(format!(
            "{name} exists already; choose another name, or overwrite it with --force"
        )),
        _ => cannot_write(&name, &cause),
    })
}

struct Recording<'a> {
    recorder: Recorder,
    name: &'a str,
    flushed: Instant,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64
}

impl Sink for Recording<'_> {
    #[inline]
    fn message(&mut self, message: Message<'_>) -> Result<()> {
        let topic = (message.topic(), message.schema_id());
        let added = self
            .recorder
            .message(topic, message.sequence(), now(), message.bytes());
        added.map_err(|cause| source_failure(self.name, &cause))
    }

    fn gap(&mut self, gap: Gap) -> Result<()> {
        let added = self
            .recorder
            .gap(gap.stream.get(), gap.first, gap.count, now());
        added.map_err(|cause| source_failure(self.name, &cause))
    }

    /// Not at every lull, or a slow feed would fill the disk's queue with single messages.
    fn flush(&mut self) -> Result<()> {
        if self.flushed.elapsed() < FLUSH_EVERY {
            return Ok(());
        }
        self.flushed = Instant::now();
        self.recorder
            .flush()
            .map_err(|cause| source_failure(self.name, &cause))
    }

    fn pause(&self, session: &Session, subscriber: &Subscriber, timeout: Duration) {
        session.pause(
            &[subscriber],
            timeout.min(FLUSH_EVERY.saturating_sub(self.flushed.elapsed())),
        );
    }
}
